"""Peers: other ways of computing a case, such as eager torch or Inductor, to time beside ours."""

import importlib
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.model import Model
from stridewise.passes.frontend.trees import tensors_in
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.verification import Verdict, verify
from stridewise.runtime_bench.profiles.results import DIRECT, EAGER
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import allows_tf32

COMPILE, INDUCTOR, STOCK = "compile", "inductor", "stock"
# For a reorder: our own plain variant, and the library that the op comes from.
BASELINE, FBGEMM = "baseline", "fbgemm"
YARDSTICK = "yardstick"
ON_TORCHS_THREADS = {DIRECT, EAGER, COMPILE, INDUCTOR, BASELINE, FBGEMM}


def require_right(verdict: Verdict) -> None:
    """Raise `UnsupportedError` if a peer's result is wrong."""
    if verdict.fault:
        raise UnsupportedError(f"its result is wrong: {verdict.fault}")


def torch_peer(
    way: str, kernel: Kernel, subject: Signature | Model, expected: Expectation
) -> dict[str, Call]:
    """Return the call to time for eager, or torch.compile with our backend or Inductor, by column.

    Raises unless its results are right.
    """
    if isinstance(subject, Model) and subject.has_state:
        raise UnsupportedError("its calls would change the module's own tensors")
    session, clock, inputs = kernel.session, kernel.clock, expected.inputs
    module = subject.module().to(session.torch_device)
    if way != EAGER:
        options = _backend_options(kernel) if way == COMPILE else {}
        backend = "stridewise" if way == COMPILE else INDUCTOR
        module = cast(Any, torch.compile(module, backend=backend, dynamic=False, options=options))
    frozen = way == INDUCTOR and isinstance(subject, Model)
    with torch.no_grad(), clock.fair_to_torch(), freezing() if frozen else nullcontext():
        tf32 = allows_tf32(session.manifest.options)
        require_right(expected.judge_for(kernel, tensors_in(module(*inputs)), tf32))
        bind = subject.baseline if way == EAGER else lambda *own: partial(module, *own)
        (call := clock.peer_call(bind, inputs))()
    return {column_for(way, None if clock.runs_torch else session.torch_device): call}


def column_for(way: str, elsewhere: torch.device | None) -> str:
    """Name a peer's column. One that ran `elsewhere` must not pass for a time on our device."""
    if elsewhere is None or way not in (EAGER, INDUCTOR):
        return way
    return f"{'torch' if way == EAGER else way}-{elsewhere.type}"


def why_not_timed(way: str, error: Exception) -> str:
    """Return a one-line message that says why a peer is not timed."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{way} is not timed: {reason}"


def yardstick_for(device: Device) -> dict[str, Call]:
    """Return the yardstick's call on a CPU, and nothing on other devices.

    The yardstick is the same work in every run and every release, to show how fast the processor
    is.
    """
    if not device.is_host:
        return {}
    image = torch.ones((2, 64, 56, 56), dtype=torch.float32, device="cpu")
    weight = torch.ones((64, 64, 3, 3), dtype=torch.float32, device="cpu")
    return {YARDSTICK: lambda: torch.conv2d(image, weight, padding=1).relu_()}


def fbgemm_peer(clock: Clock[Any], signature: ReorderSignature, expected: Expectation) -> Call:
    """Return a verified call of FBGEMM's own reorder op, to time."""
    if not clock.runs_torch:
        raise UnsupportedError("it does not run on this device")
    importlib.import_module("fbgemm_gpu")
    shape, ops = signature.shape, torch.ops.fbgemm
    op = ops.reorder_batched_ad_indices if signature.length else ops.reorder_batched_ad_lengths
    # It has no kernel for 16-bit integers.
    tensors = [t.view(torch.float16) if t.itemsize == 2 else t for t in expected.inputs]
    numbers = [shape.ads, shape.broadcast, *[shape.results] * bool(signature.length)]
    result = op(*tensors, *numbers).view(expected.results[0].dtype)
    require_right(verify([result], expected.results[:1]))
    return clock.peer_call(lambda *own: partial(op, *own, *numbers), tensors)


def _backend_options(kernel: Kernel) -> dict[str, Any]:
    winograd = kernel.artifact.manifest.options.winograd
    return {"target": kernel.target, "device": kernel.device.uri, "winograd": winograd}


def freezing() -> Any:
    """Return a context that turns on Inductor's weight freezing.

    Dynamo reads this setting too, so it cannot be one of Inductor's options.
    """
    from torch._inductor import config

    return config.patch(freezing=True)
