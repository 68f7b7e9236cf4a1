"""The memory that loading a CUDA bundle takes, on the host and on the simulated GPU.

The kernels that pack weights are not run, since the simulator would take hours over a gigabyte.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import stridewise as sw
from stridewise.runtime_bench.devices.simulated.simulated_gpu import SimulatedGpu

CHANNELS = 2048


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(bundle: Path, nbytes: int) -> None:
    SimulatedGpu.launch = lambda *_: None
    load, _ = sw.load, sw.Kernel
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    session = load(bundle, device="cuda-sim").session
    memory, steps = session.mock.gpu.memory, len(session.manifest.plan.loading)
    host = status_bytes("VmHWM") - before - memory.peak_bytes
    print(f"{nbytes / 1e9:.2f} GB of weights, {steps} steps at load")
    print(f"Host, beyond the device's memory: {host / nbytes:.2f}x at the peak")
    peak, after = memory.peak_bytes / nbytes, memory.nbytes / nbytes
    print(f"Device: {peak:.2f}x at the peak, {after:.2f}x afterwards")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=14, help="of 75 MB each")
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.load:
        measure(given.load, given.layers * CHANNELS**2 * 9 * 2)
        return
    # Each filter is folded with its norm and packed at load, which makes two copies on the way.
    model, x = torch.nn.Sequential(), torch.randn(1, CHANNELS, 8, 8).half()
    for _ in range(given.layers):
        model.append(torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, dtype=x.dtype))
        model.append(torch.nn.BatchNorm2d(CHANNELS, dtype=x.dtype))
    with tempfile.TemporaryDirectory() as folder:
        bundle = f"{folder}/model.swb"
        sw.compile(model.eval(), (x,), target="cuda:sm_90").save(bundle, strip=True)
        subprocess.run([sys.executable, *sys.argv, "--load", bundle], check=True)


if __name__ == "__main__":
    main()
