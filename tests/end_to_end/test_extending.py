"""A backend, a device and a kernel family from outside the package, which is left as it is."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch

import stridewise as sw
from stridewise.core.artifact import Dispatch
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import Launch
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.targets.cpu.backend import CpuBackend
from stridewise.passes.targets.cpu.builder import cpu_loops
from stridewise.passes.targets.registry import BACKENDS
from stridewise.runtime_bench.devices import registry
from stridewise.runtime_bench.devices.cpu.device import CpuDevice
from stridewise.runtime_bench.devices.cpu.session import CpuSession


@dataclass(frozen=True)
class SquareProblem:
    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    label, flops = "square", 1

    def reference(self, x):
        return x * x


@dataclass(frozen=True, kw_only=True)
class SquareOp(KernelOp):
    name = "toy.square"

    def problem(self):
        source, result = self.specs("x", "squares")
        return SquareProblem((source,), result)


@dataclass(frozen=True)
class Shares:
    workgroups: int


class Squares(Generator):
    """It writes two tensors, and takes an offset as a scalar."""

    family, schedule_types = SquareProblem, (Shares,)

    def default(self, problem):
        return Shares(1)

    def starts(self, problem):
        return [Shares(2)]

    def lower(self, library, problem, schedule, operands):
        each = problem.result.elements // schedule.workgroups

        def emit(b, source, copy, squares):
            for at in b.loop(b.workgroup * each, (b.workgroup + 1) * each):
                b.store(x := b.load(source, at), copy, at)
                b.store(b.mul(x, b.load(source, at + b.scalars[0])), squares, at)

        specs = (*problem.operands, problem.result, problem.result)
        dispatch = Dispatch.over("square", "compute", specs, schedule=str(schedule), written=2)
        kernel = Launch(
            (problem, schedule), dispatch, cpu_loops(self.target, schedule.workgroups, emit)
        )
        return library.launch(kernel, operands, [0])[1:]


class FindSquares(sw.Pass):
    def apply(self, module, compilation):
        for op in sw.Op.all_in(module):
            match op:
                case sw.Op("aten.mul.Tensor", [a, b]) if a == b:
                    with torch_ir.before(op.operation):
                        op.replace_with(sw.Op(SquareOp.in_logical_order(op.value, a.value).emit()))


class ToyBackend(CpuBackend):
    name = spelling = "toy"
    generators: ClassVar = [Squares, *CpuBackend.generators]

    @staticmethod
    def resolve(architecture):
        return replace(CpuBackend.resolve(architecture), backend="toy")


class ToyDevice(CpuDevice):
    schemes, backend = ("toybox",), "toy"

    def open(self, artifact):
        return CpuSession(artifact, "local-sync")


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * x) @ x


X, PASSES = torch.randn(8, 8), [FindSquares(), *sw.default_passes()]


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", ToyBackend)
    monkeypatch.setattr(registry, "DEVICES", [*registry.DEVICES, ToyDevice])


@pytest.mark.usefixtures("toys", "own_cache", "workers_in_this_process")
def test_a_toy_backend_compiles_tunes_runs_and_profiles_a_toy_family():
    kernel = sw.tune(Model(), (X,), device="toybox", passes=PASSES, budget=20)
    torch.testing.assert_close(kernel(X), Model()(X))
    square, product = kernel.dispatches[0], kernel.dispatches[-1]
    assert kernel.target.startswith("toy:")
    assert (square.name[:7], square.tuned, product.name[:7]) == ("square_", True, "matmul_")
    (case,) = sw.profile(kernel).cases
    assert case.status == "ok"
    assert all(each.median_us for each in case.kernels)


def test_a_backend_without_the_family_says_so():
    with pytest.raises(sw.UnsupportedError, match="has no kernel for a SquareProblem"):
        sw.compile(Model(), (X,), passes=PASSES)
