"""Verifies each sample model on the CPU and on Vulkan, and compiles it for CUDA."""

import argparse
import copy
import runpy
from pathlib import Path

import torch

import stridewise as sw
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify

SAMPLES = Path(__file__).parents[1] / "samples"
MODELS = ["convnext", "mobilenet", "unet", "resnet18"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--targets", default="cpu,vulkan,cuda:sm_80", help="with commas")
    arguments = parser.parse_args()

    faults = []
    for name in arguments.models:
        model, args = runpy.run_path(str(SAMPLES / f"{name}.py"))["build"]()
        program = sw.export(model, args)
        with torch.no_grad():
            expected = copy.deepcopy(model).double()(*(arg.double() for arg in args))
        for target in arguments.targets.split(","):
            kernel, outcome = sw.compile(program, target=target), "compiles"
            if not target.startswith("cuda") or torch.cuda.is_available():
                verdict = verify([kernel(*args)], [expected], MODEL_TOLERANCE)
                outcome = verdict.fault or f"matches float64 to {verdict.error:.1e}"
                faults.append(verdict.fault)
            print(f"{name} for {target}: {outcome}", flush=True)
    raise SystemExit(any(faults))


if __name__ == "__main__":
    main()
