"""Tests a kernel that has passed an ordinary call at other sizes, on streams and in graphs."""

from collections.abc import Iterable, Sequence

import torch

from stridewise.passes.signatures.tensors import empty, random_tensors
from stridewise.runtime_bench.measure.expectation import Expectation, computed_expectation
from stridewise.runtime_bench.measure.jobs import Subject
from stridewise.runtime_bench.measure.verification import Verdict, poisoned
from stridewise.runtime_bench.runtime.kernel import Kernel

_STREAMS = 3


def at_other_sizes(kernel: Kernel, subject: Subject) -> Verdict:
    """Call a kernel with dynamic shapes at smaller and larger odd sizes than its example's."""
    verdicts, example = [], kernel.artifact.manifest.dynamic_dims
    for factor in 1, 3:
        sizes = [min(max(s.example * factor // 2 | 1, s.low), s.high) for s in example]
        specs = kernel.artifact.manifest.at(sizes).interface.inputs
        inputs = kernel.placed(random_tensors(specs, seed=1))
        verdict = computed_expectation(kernel, subject, inputs).judge(kernel.run(inputs))
        verdicts.append((f"at the sizes {sizes}", verdict))
    return _first_fault(verdicts)


def on_several_streams(kernel: Kernel, subject: Subject) -> Verdict:
    """Queue calls on streams that start late, so that they overlap, each on inputs of its own."""
    streams = kernel.device.streams(kernel.session)
    assert streams
    expectations, results = _on_new_data(kernel, subject, _STREAMS), []
    for expected in expectations:
        with streams.delayed():
            results.append(kernel.run([tensor.clone() for tensor in expected.inputs]))
    streams.synchronize()
    return _first_fault(("on a side stream", e.judge(r)) for e, r in zip(expectations, results))


def from_a_graph(kernel: Kernel, subject: Subject) -> Verdict:
    """Capture a call in a CUDA graph, and replay it on new data."""
    streams, place = kernel.device.streams(kernel.session), kernel.session.torch_device
    assert streams
    interface, verdicts = kernel.artifact.manifest.interface, []
    inputs = kernel.placed(random_tensors(interface.inputs, seed=0))
    outputs = kernel.run(inputs, [empty(spec, place) for spec in interface.outputs])
    replay = streams.capture(lambda: kernel.run(inputs, outputs))
    for expected in _on_new_data(kernel, subject, 2):
        for tensor, new in zip(inputs, expected.inputs):
            tensor.copy_(new)
        for tensor in outputs:
            poisoned(tensor)
        replay()
        streams.synchronize()
        verdicts.append(("replayed from a graph", expected.judge(outputs)))
    return _first_fault(verdicts)


def _on_new_data(kernel: Kernel, subject: Subject, count: int) -> list[Expectation]:
    specs = kernel.artifact.manifest.interface.inputs
    sets: Iterable[Sequence[torch.Tensor]] = (random_tensors(specs, n + 1) for n in range(count))
    return [computed_expectation(kernel, subject, kernel.placed(inputs)) for inputs in sets]


def _first_fault(verdicts: Iterable[tuple[str, Verdict]]) -> Verdict:
    for when, verdict in verdicts:
        if verdict.fault:
            return Verdict(verdict.error, f"{when}, {verdict.fault}")
    return Verdict(0.0)
