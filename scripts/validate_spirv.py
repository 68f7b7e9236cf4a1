"""Runs spirv-val on the suite and the small benchmark models, for each named Vulkan target."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

import torch
from architectures import ARCHITECTURES, build
from cases import suite
from support.spirv import objections_to

import stridewise as sw
from stridewise.passes.targets.vulkan.targets import GPUS


def programs(pattern: str, dtypes: list[str]) -> Iterator[tuple[str, sw.Program]]:
    for dtype in dtypes:
        for signature in (replace(each, dtype=dtype) for each in suite()):
            if re.search(pattern, signature.name):
                yield signature.name, sw.export(signature)
        for name in (name for name in ARCHITECTURES if re.search(pattern, name)):
            yield f"{name} {dtype}", sw.export(*build(name, True, getattr(torch, dtype)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for the names")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "float32"])
    parser.add_argument("--targets", nargs="+", default=[*GPUS], choices=[*GPUS])
    given, valid, invalid = parser.parse_args(), 0, 0
    for name, program in programs(given.filter, given.dtypes):
        for arch in given.targets:
            try:
                objections = objections_to(sw.compile(program, target=f"vulkan:{arch}"))
            except sw.UnsupportedError as error:
                print(f"{name} for {arch} is refused: {error}", flush=True)
                continue
            valid, invalid = valid + (not objections), invalid + bool(objections)
            print(f"{name} for {arch}:", *objections[:1] or ["valid"], flush=True)
    print(f"{valid} programs are valid, and {invalid} are not")
    sys.exit(bool(invalid or not valid))


if __name__ == "__main__":
    main()
