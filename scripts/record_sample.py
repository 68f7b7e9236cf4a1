"""Records the profile that the dashboard offers as its sample. Run it on a quiet machine.

python scripts/record_sample.py
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode
from stridewise.tui.open_profile import SAMPLE

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ["samples/unet.py:build --batch 8 --train", "samples/resnet50_layers.txt"]
MOST_BYTES, LISTED = 1 << 20, 20


def record(workload: str, path: Path) -> Profile:
    words = [*workload.split(), "--output", str(path), "--overwrite", "--no-kernels"]
    subprocess.run([sys.executable, "-m", "stridewise", "run", *words], cwd=ROOT, check=True)
    return Profile.load(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "sample.swp")
        step, layers = (record(workload, recording) for workload in WORKLOADS)
        # All the code of a whole step would not fit.
        (case,) = step.cases
        slowest = sorted(case.kernels, key=lambda kernel: -(kernel.median_us or 0))[:LISTED]
        listings = step.code[case.key].listings
        kept = {n: listings[n] for kernel in slowest if (n := kernel.dispatch.name) in listings}
        code = {case.key: CaseCode((), kept), **layers.code}
        profile = replace(layers, cases=[case, *layers.cases], code=code)
        profile.save(recording)
        size = recording.stat().st_size
    if any(case.is_noisy for case in profile.cases):
        sys.exit("the machine was too busy")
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
