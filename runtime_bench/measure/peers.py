"""Other ways of computing a case, to time beside ours."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import Options
from stridewise.passes.export.model import Model
from stridewise.passes.export.trees import tensors_in
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.timing import Call
from stridewise.runtime_bench.measure.verification import Verdict, verify
from stridewise.runtime_bench.profiles.results import EAGER
from stridewise.runtime_bench.runtime.gpu_session import GpuSession
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import allows_tf32, torch_switched_like
from stridewise.runtime_bench.runtime.session import Session
from stridewise.runtime_bench.runtime.torch_session import TorchGpuSession

# torch cannot run on a Vulkan device, and its time on the CPU must not pass for a GPU's.
EAGER_ON_CPU = "torch-cpu"
COMPILE, INDUCTOR, STOCK = "compile", "inductor", "stock"
# For a reorder: our own plain variant, and the library that the op comes from.
BASELINE, FBGEMM = "baseline", "fbgemm"
ON_TORCHS_THREADS = {EAGER, COMPILE, INDUCTOR, BASELINE, FBGEMM}


def require_right(verdict: Verdict) -> None:
    if verdict.fault:
        raise UnsupportedError(f"its result is wrong: {verdict.fault}")


def torch_peer(
    way: str, kernel: Kernel, subject: Signature | Model, expected: Expectation
) -> dict[str, Call]:
    """Eager, or torch.compile with our backend or Inductor. Raises unless its results are right."""
    session, inputs = kernel.session, expected.inputs
    module = subject.module().to(session.torch_device)
    if way != EAGER:
        options = _backend_options(kernel) if way == COMPILE else {}
        backend = "stridewise" if way == COMPILE else INDUCTOR
        module = cast(Any, torch.compile(module, backend=backend, dynamic=False, options=options))
    frozen = way == INDUCTOR and isinstance(subject, Model)
    with torch.no_grad(), torch_beside(session), _freezing() if frozen else nullcontext():
        require_right(
            expected.judge(tensors_in(module(*inputs)), allows_tf32(session.manifest.options))
        )
        if way == EAGER:
            return eager_peer(session, subject, inputs)
    if isinstance(session, TorchGpuSession):
        return {way: _waiting(session, lambda *own: partial(module, *own), inputs)}
    on_cpu = way == INDUCTOR and isinstance(session, GpuSession)
    return {f"{way}-cpu" if on_cpu else way: lambda: module(*inputs)}


def fbgemm_peer(session: Session, signature: ReorderSignature, expected: Expectation) -> Call:
    if isinstance(session, GpuSession) and not isinstance(session, TorchGpuSession):
        raise UnsupportedError("it does not run on this device")
    importlib.import_module("fbgemm_gpu")
    shape, ops = signature.shape, torch.ops.fbgemm
    op = ops.reorder_batched_ad_indices if signature.length else ops.reorder_batched_ad_lengths
    # It has no kernel for 16-bit integers.
    tensors = [t.view(torch.float16) if t.itemsize == 2 else t for t in expected.inputs]
    numbers = [shape.ads, shape.broadcast, *[shape.results] * bool(signature.length)]
    call = partial(op, *tensors, *numbers)
    require_right(verify([call().view(expected.results[0].dtype)], expected.results[:1]))
    if isinstance(session, TorchGpuSession):
        return _waiting(session, lambda *own: partial(op, *own, *numbers), tensors)
    return call


def _backend_options(kernel: Kernel) -> dict[str, Any]:
    winograd = kernel.artifact.manifest.options.winograd
    return {"target": kernel.target, "device": kernel.session.uri, "winograd": winograd}


def _freezing() -> Any:
    """Dynamo reads this setting too, so it cannot be one of Inductor's options."""
    from torch._inductor import config

    return config.patch(freezing=True)


def _waiting(
    session: TorchGpuSession, bind: Callable[..., Call], inputs: Sequence[torch.Tensor]
) -> Call:
    """Like ours, its calls take turns among copies of the inputs, and wait for the GPU."""
    stream = torch.cuda.current_stream(inputs[0].device)

    def call_and_wait(call: Call) -> None:
        call()
        stream.synchronize()

    def on_a_copy() -> Call:
        return partial(call_and_wait, bind(*(tensor.detach().clone() for tensor in inputs)))

    return session.rotating(on_a_copy)


def eager_peer(
    session: Session, signature: Signature | Model, inputs: Sequence[torch.Tensor]
) -> dict[str, Call]:
    """The call, which has been tried once, under the name that says where it runs."""
    if isinstance(session, TorchGpuSession):
        with torch_beside(session):
            return {EAGER: _waiting(session, signature.baseline, inputs)}
    call = signature.baseline(*inputs)
    call()
    return {EAGER_ON_CPU if isinstance(session, GpuSession) else EAGER: call}


def torch_beside(session: Session) -> AbstractContextManager[None]:
    on_card = isinstance(session, TorchGpuSession)
    return fair_torch(session.manifest.options) if on_card else nullcontext()


@contextmanager
def fair_torch(options: Options) -> Iterator[None]:
    """cuDNN may search for its best algorithm, and torch may use TF32 only where we may."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        with torch_switched_like(options):
            yield
    finally:
        cudnn.benchmark = before
