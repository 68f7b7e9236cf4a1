"""The reorder's two launches: one checks the offsets, and the next moves the data."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Kind
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.builder import Buffer, Builder
from stridewise.passes.ir.index import UNBOUNDED
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.ragged.batch import RaggedBatch, Words
from stridewise.passes.kernels.ragged.problem import ReorderProblem, Sizes, WorkSplit
from stridewise.passes.signatures.reorder import Reordering, Shape


class RaggedGenerator(Generator[ReorderProblem, T]):
    """The base of the reorder's generators. A target says how its threads visit the blocks."""

    family = ReorderProblem
    # The bytes in the widest integer that its kernels load.
    word_bytes: ClassVar[int]

    @abstractmethod
    def work_split(self, kind: Reordering, shape: Shape) -> WorkSplit:
        """Choose how a call of this shape shares out its work. It runs in every call."""

    @abstractmethod
    def loops(self, problem: ReorderProblem, emit: Callable[..., None]) -> Loops:
        """Wrap the code of either launch as a kernel of this target."""

    @abstractmethod
    def check(self, batch: RaggedBatch) -> None:
        """Emit the first launch, which sets the flag unless all offsets agree."""

    @abstractmethod
    def move(self, batch: RaggedBatch) -> None:
        """Emit the second launch, which copies each block to its place."""

    def lower(
        self, library: KernelLibrary, problem: ReorderProblem, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        specs, (*inputs, faults) = problem.words(self.word_bytes), operands
        result = problem.words()["results"]
        empty = torch_ir.unwritten(torch_ir.tensor_type(result.shape, result.dtype))
        tensors = dict(zip(specs, (*inputs, torch_ir.to_builtin(empty), faults)))
        offsets = [name for name in specs if name.endswith("offsets")]
        each = {name: max(n // self.word_bytes, 1) for name, (_, n) in problem.tensors.items()}

        def launch(
            name: str, kind: Kind, body: Callable[[RaggedBatch], None], *others: str
        ) -> None:
            names = *offsets, "faults", *others

            def emit(b: Builder, *buffers: Buffer) -> None:
                words = {name: Words(b, at.memref, each[name]) for name, at in zip(names, buffers)}
                sizes = Sizes(*(b.variable(b.value(n), 0, UNBOUNDED) for n in problem.sizes))
                batch = RaggedBatch(b, problem.kind, sizes, words)
                with b.when(not others or b.less(batch.faults.index(0), 1)):
                    body(batch)

            moved = sum(specs[each].nbytes for each in others or names)
            bound = tuple(specs[each] for each in names)
            dispatch = Dispatch(name, kind, bytes=moved, operands=bound)
            kernel = Launch(problem, dispatch, self.loops(problem, emit))
            (tensors[names[-1]],) = library.launch(kernel, [tensors[each] for each in names])

        launch("check_offsets", "compute", self.check)
        launch(problem.kind.name, "copy", self.move, "values", "results")
        return [tensors["results"], tensors["faults"]]
