"""Sets up the peers that the check times our kernels against: torch's own, at their fastest."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.jobs import Job, Settings
from stridewise.runtime_bench.measure.peers import INDUCTOR, column_for, freezing, why_not_timed
from stridewise.runtime_bench.measure.profiling import timed_call
from stridewise.runtime_bench.profiles.results import DIRECT, EAGER
from stridewise.runtime_bench.runtime.kernel import Kernel


def torch_peers(
    job: Job,
    kernel: Kernel,
    settings: Settings,
    inputs: Sequence[torch.Tensor],
    _: Expectation | None,
) -> tuple[dict[str, Call], list[str]]:
    """Return the calls to time, and the names of the peers that could not be set up.

    A whole model is replayed from a CUDA graph wherever the device has them: ours, and each peer.
    torch's results are not judged, since cuDNN's fastest kernels may round more than we allow ours.
    """
    if kernel.device.simulated:
        return {}, []
    calls, absent, is_model = dict[str, Call](), list[str](), INDUCTOR in settings.peers
    streams = kernel.device.streams(kernel.session) if is_model else None
    if streams and kernel.session.is_capturable:
        with kernel.clock.replaying(streams):
            calls[DIRECT] = timed_call(kernel, inputs)
    for way in settings.peers:
        name = column_for(way, kernel.clock.peer_device() if not kernel.clock.runs_torch else None)
        try:
            with kernel.clock.replaying(streams), torch.no_grad(), kernel.clock.fair_to_torch():
                calls[name] = _warmed_up(way, job, kernel, inputs)
        except Exception as error:  # Other compilers fail with any kind of error.
            settings.complain(why_not_timed(way, error))
            absent.append(name)
    return calls, absent


def _warmed_up(way: str, job: Job, kernel: Kernel, inputs: Sequence[torch.Tensor]) -> Call:
    clock, subject = kernel.clock, job.signature or job.model
    assert subject
    bind: Callable[..., Call]
    if isinstance(subject, ReorderSignature):
        # torch has no ragged reorder, but where all requests are alike it is a transpose.
        bind = lambda *own: partial(subject.reference, *own)  # noqa: E731
    elif way == EAGER:
        bind = subject.baseline
    else:
        # Cases share their code, and after a few shapes Dynamo would quietly run it eagerly.
        torch.compiler.reset()
        compiled = torch.compile(subject.module().to(clock.peer_device()), dynamic=False)
        bind = lambda *own: partial(compiled, *own)  # noqa: E731
    with freezing() if way == INDUCTOR else nullcontext():
        (call := clock.peer_call(bind, [each.to(clock.peer_device()) for each in inputs]))()
    return call
