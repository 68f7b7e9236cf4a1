"""torch's own kernel, as something to time beside ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.measure.timing import Call
from stridewise.runtime_bench.profiles.results import EAGER
from stridewise.runtime_bench.runtime.gpu_session import GpuSession
from stridewise.runtime_bench.runtime.session import Session
from stridewise.runtime_bench.runtime.torch_session import TorchGpuSession

# torch cannot run on a Vulkan device, and its time on the CPU must not pass for a GPU's.
EAGER_ON_CPU = "torch-cpu"


def eager_peer(
    session: Session, signature: Signature, inputs: Sequence[torch.Tensor]
) -> dict[str, Call]:
    """The call, which has been tried once, under the name that says where it runs."""
    if isinstance(session, TorchGpuSession):
        with best_exact_cudnn():
            return {EAGER: session.rotating(lambda: waiting_baseline(signature, inputs))}
    call = signature.baseline(*inputs)
    call()
    return {EAGER_ON_CPU if isinstance(session, GpuSession) else EAGER: call}


def waiting_baseline(signature: Signature, inputs: Sequence[torch.Tensor]) -> Call:
    """Like a bound call of ours, it has its own copy of the inputs and waits for the GPU."""
    baseline = signature.baseline(*(tensor.detach().clone() for tensor in inputs))
    stream = torch.cuda.current_stream(inputs[0].device)

    def call() -> None:
        baseline()
        stream.synchronize()

    return call


@contextmanager
def best_exact_cudnn() -> Iterator[None]:
    """cuDNN may search for its best algorithm, but not use TF32, which would fail verification."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = True, False
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before
