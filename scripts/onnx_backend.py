"""Runs ONNX's own backend tests for the ops that reach our kernels.

python scripts/onnx_backend.py [--filter REGEX]
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import stridewise as sw

OPS = re.compile(r"Conv|ConvTranspose|\w*Pool|\w*Normalization|LRN|Gemm|MatMul")


def outcome(case: Any, path: Path) -> str:
    """Anything but "passed" or "refused" is a fault."""
    onnx.save(case.model, path)
    inputs, expected = case.data_sets[0]
    inputs = [np.asarray(each) for each in inputs]
    try:
        found = sw.compile(path, inputs)(*inputs)
    except sw.StridewiseError as error:
        return f"refused: {error}"
    results = found if isinstance(found, tuple) else (found,)
    tolerances = {"rtol": case.rtol, "atol": case.atol, "equal_nan": True}
    for ours, theirs in zip(results, expected, strict=True):
        if ours.shape != np.shape(theirs) or not np.allclose(ours, theirs, **tolerances):
            return "wrong"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--filter", default="", help="a regular expression for test names")
    arguments, counts = parser.parse_args(), Counter[tuple[str, str]]()
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            ops = [node.op_type for node in case.model.graph.node]
            if len(ops) == 1 and OPS.fullmatch(ops[0]) and re.search(arguments.filter, case.name):
                found = outcome(case, Path(folder, "model.onnx"))
                counts[ops[0], found.partition(":")[0]] += 1
                if found != "passed":
                    print(f"{case.name}: {found}", flush=True)
    for (op, found), count in sorted(counts.items()):
        print(f"{op}: {count} {found}")
    sys.exit(any(found == "wrong" for _, found in counts))


if __name__ == "__main__":
    main()
