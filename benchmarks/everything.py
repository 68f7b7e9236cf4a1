"""Runs, one after another, every benchmark whose times docs/performance.md gives.

It takes about two hours on two cores, with empty caches.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = (
    "ceilings.py",
    "training_steps.py speed",
    "cpu_suite.py",
    "cpu_suite.py --dtype bfloat16",
    "pretrained.py",
    "norms.py speed",
    "start_up.py",
    "call_overhead.py",
    "dashboard.py",
    "reorder.py",
    "int8_suite.py",
    "int4_decoding.py --keep {files}",
    "quantized.py --keep {files}",
    "onnx_files.py --keep {files}",
    "cpu_models.py time --onnx {files}",
    "decoding.py bundle",
    "dynamic_shapes.py time --sizes 6",
    "decoding.py start",
    "resnet50.py",
    "training.py",
    "start_up.py --memory",
    "norms.py checks",
    "cuda_calls.py",
    "winograd.py suite",
    "winograd.py uneven",
    r"cpu_suite.py --stock --filter '^conv (?!.* g\d).*HWC fwd'",
    "cpu_limits.py --filter '3x3 p1 f32 NHWC dw'",
    "flat_memory.py --calls 100000",
    "tuning.py --sample 14",
    "diff_gate.py --pairs 8",
    "ragged_sweep.py",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the exported models stay")
    given, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as spare:
        files = given.keep or spare
        for command in COMMANDS:
            script, *words = (each.format(files=files) for each in shlex.split(command))
            print(f"\n## {shlex.join([script, *words])}\n", flush=True)
            start = time.monotonic()
            if subprocess.call([sys.executable, Path(__file__).with_name(script), *words]):
                failed.append(script)
            print(f"\n({time.monotonic() - start:.0f} s)", flush=True)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
