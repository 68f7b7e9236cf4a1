"""Times Vulkan launches. Only IREE's tools can take timestamps, so this uses a child process."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stridewise.core.artifact import ENTRY_POINT, Artifact
from stridewise.core.weights import SCOPE
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.drivers import runtime_tool

_TIMEOUT_SECONDS = 600


def trace_launches(
    artifact: Artifact,
    uri: str,
    inputs: Sequence[bytes],
    other_sizes: Sequence[int],
    integers: Sequence[int],
    calls: int,
) -> list[tuple[str, float]]:
    """Return each launch's name and microseconds, in order, for loading and `calls` + 1 calls.

    `other_sizes` are the bytes of the results and the arena, and `integers` the dynamic sizes.
    """
    with tempfile.TemporaryDirectory(prefix="stridewise-") as name:
        folder = Path(name)
        (folder / "module.vmfb").write_bytes(artifact.binary)
        # "&" passes a bare buffer.
        arguments = []
        for number, content in enumerate(inputs):
            (folder / f"{number}.bin").write_bytes(content.ljust(_padded(len(content)), b"\0"))
            arguments.append(f"--input=&{_padded(len(content))}xi8=@{number}.bin")
        arguments += [f"--input=&{_padded(size)}xi8" for size in other_sizes]
        arguments += [f"--input={integer}" for integer in integers]
        if artifact.weights:
            with (folder / "weights.irpa").open("wb") as stream:
                artifact.weights.write(stream)
            arguments += [f"--parameters={SCOPE}=weights.irpa"]
        _run(
            folder,
            "iree-benchmark-module",
            "--module=module.vmfb",
            f"--device={uri}",
            f"--function={ENTRY_POINT}",
            *arguments,
            # The first call also builds the pipelines.
            f"--benchmark_min_time={calls + 1}x",
            "--device_profiling_mode=dispatch-events",
            "--device_profiling_output=trace.ireeprof",
        )
        flags = "--format=jsonl", "--dispatch_events"
        lines = _run(folder, "iree-profile", "dispatch", *flags, "trace.ireeprof")
    records = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    return [
        (record["key"], record["duration_ns"] / 1000)
        for record in records
        if record["type"] == "dispatch_event"
    ]


def _padded(size: int) -> int:
    """Round a buffer's size up, since kernels may touch the whole word that holds its last byte."""
    return max(-(-size // 64), 1) * 64


def _run(folder: Path, tool: str, *arguments: str) -> str:
    command = [runtime_tool(tool), *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{tool} did not end within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise DeviceError(f"{tool} failed: {done.stderr.strip()[-300:]}")
    return done.stdout
