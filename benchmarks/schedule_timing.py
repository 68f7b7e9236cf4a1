"""Verifies and times many schedules on a CUDA card, compiling on every core meanwhile."""

import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.synchronize import Lock

import torch

import stridewise as sw
from stridewise.core.artifact import SPILL_BYTES, Options
from stridewise.core.targets import Target
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.kernels.generator import schedule_to_text
from stridewise.passes.signatures.tensors import empty
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.gpu.torch_trace import trace_device
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.verification import TOLERANCES
from stridewise.runtime_bench.tuning.candidates import compile_candidate, problems_in

CALLS = 7
EVICTED_BYTES = 2**27
TF32 = Options(tf32_convs=True, tf32_matmuls=True)

_card: Lock


@dataclass(frozen=True)
class Layer:
    """Microseconds by the device's clock, for each kernel of a call. f32 means TF32."""

    signature: sw.ConvSignature
    cudnn_us: float = 0
    times: dict[TensorCoreSchedule, list[float]] = field(default_factory=dict)
    faults: dict[TensorCoreSchedule, str] = field(default_factory=dict)


def problem_of(signature: sw.ConvSignature, target: Target) -> GemmProblem:
    (problem,) = problems_in(sw.export(signature), target, TF32)
    return problem


def time_layers(
    jobs: Sequence[tuple[sw.ConvSignature, Sequence[TensorCoreSchedule]]], workers: int
) -> Iterator[Layer]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start, (context.Lock(),)) as pool:
        yield from pool.map(_time_layer, *zip(*jobs))


def _start(card: Lock) -> None:
    global _card
    _card = card
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    with card:
        torch.ones(1, device="cuda")


def _time_layer(signature: sw.ConvSignature, schedules: Sequence[TensorCoreSchedule]) -> Layer:
    target = find_target("cuda")
    problem, kernels, faults = problem_of(signature, target), {}, {}
    for schedule in schedules:
        try:
            kernel = sw.Kernel(compile_candidate(problem, target, TF32, schedule_to_text(schedule)))
            if spilled := max(d.resources.get(SPILL_BYTES, 0) for d in kernel.dispatches):
                faults[schedule] = f"spills {spilled} bytes"
            kernel.session.require_open()
            kernels[schedule] = kernel
        except sw.StridewiseError as error:
            faults[schedule] = str(error)
    # Until here the card has only loaded code. Now it is this process's alone.
    with _card:
        args = [empty(spec, "cuda").normal_() for spec in signature.arguments]
        # A problem takes the image, the filter and the features in that order.
        inputs = args[:: 1 if (signature.direction == "forward") != signature.transposed else -1]
        expected = Expectation(inputs, signature.reference(*args), TOLERANCES[torch.float16])
        for schedule, kernel in list(kernels.items()):
            if fault := expected.check(kernel).fault:
                faults[schedule] = fault
                del kernels[schedule]
        outputs = [empty(spec, "cuda") for spec in signature.results]
        calls = [lambda k=kernel: k.run(inputs, outputs) for kernel in kernels.values()]
        cudnn, *ours = _kernel_times([signature.baseline(*args), *calls])
    return Layer(signature, round(sum(cudnn), 2), dict(zip(kernels, ours)), faults)


def _kernel_times(calls: Sequence[Call]) -> list[list[float]]:
    """For each call, the median of each of its kernels, with the L2 cache evicted before."""
    evicted = torch.ones(EVICTED_BYTES // 4096, 1024, device="cuda")

    def one_round() -> None:
        for call in calls:
            evicted.amax(1)
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()

    one_round()
    launches = trace_device(one_round, CALLS)
    groups: list[list[float]] = []
    for name, microseconds in launches:
        if name == launches[0][0]:
            groups.append([])
        else:
            groups[-1].append(microseconds)
    if len(groups) != CALLS * len(calls):
        return _kernel_times(calls)  # The profiler dropped a launch.
    return [
        [round(statistics.median(kernel), 2) for kernel in zip(*groups[number :: len(calls)])]
        for number in range(len(calls))
    ]
