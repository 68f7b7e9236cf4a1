"""Verifies each sample model on the CPU and on Vulkan, and compiles it for CUDA."""

import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples"
MODELS = ("convnext", "mobilenet", "unet", "resnet18")


def main() -> None:
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        steps = {
            "cpu": ["run", "--seconds=0"],
            "vulkan": ["run", "--seconds=0", "--via=direct"],
            "cuda:sm_80": ["compile", f"--output={folder}/model.swb"],
        }
        for model in sys.argv[1:] or MODELS:
            for target, (command, *options) in steps.items():
                words = [command, f"{SAMPLES / model}.py:build", f"--target={target}", *options]
                done = subprocess.run(
                    [sys.executable, "-m", "stridewise", *words], capture_output=True, text=True
                )
                outcome = {"run": "matches float64", "compile": "compiles"}[command]
                problem = f"FAILS\n{done.stdout}{done.stderr}"
                print(
                    f"{model} for {target}: {problem if done.returncode else outcome}", flush=True
                )
                failed |= bool(done.returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
