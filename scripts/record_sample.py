"""Records the profile that the dashboard offers as its sample. Run it on a quiet machine.

python scripts/record_sample.py
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.tui.open_profile import SAMPLE

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ["samples/unet.py:build --batch 8 --train", "samples/resnet50_layers.txt"]
MOST_BYTES = 1 << 20


def record(workload: str, path: Path) -> Profile:
    words = [*workload.split(), "--output", str(path), "--overwrite", "--no-kernels"]
    subprocess.run([sys.executable, "-m", "stridewise", "run", *words], cwd=ROOT, check=True)
    return Profile.load(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "sample.swp")
        step, layers = (record(workload, recording) for workload in WORKLOADS)
        # The IR after each pass of a whole step would not fit.
        listings = {key: replace(code, stages=()) for key, code in step.code.items()}
        profile = replace(
            layers, cases=[*step.cases, *layers.cases], code={**listings, **layers.code}
        )
        profile.save(recording)
        size = recording.stat().st_size
    if size > MOST_BYTES:
        sys.exit(f"the recording has {size:,} bytes, and the wheel should carry {MOST_BYTES:,}")
    everything = repr((profile.environment, profile.cases, profile.code, profile.extras))
    for local in (ROOT, Path.home(), sys.prefix, sys.base_prefix, tempfile.gettempdir()):
        if f"{local}/" in everything:
            sys.exit(f"the recording holds a path of this machine, under {local}")
    profile.save(SAMPLE)
    print(f"Wrote {SAMPLE.name}. Redraw the screenshot with scripts/screenshot.py.")


if __name__ == "__main__":
    main()
