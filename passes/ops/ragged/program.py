"""The reorder as a whole module: a launch that checks the offsets, then one that moves the data."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, hal

from stridewise.passes.artifact import Dispatch
from stridewise.passes.ir.builder import Buffer, Builder
from stridewise.passes.ir.launch import (
    ANY_SIZE,
    KernelLibrary,
    Launch,
    Loops,
    flat_spec,
    tensor_type,
)
from stridewise.passes.ir.modules import declare_entry, parse_module
from stridewise.passes.ir.torch_ir import builtin_type
from stridewise.passes.ops.generator import Generator, T
from stridewise.passes.ops.ragged.batch import Batch, Words
from stridewise.passes.reordering import Reordering, Sizes
from stridewise.passes.signatures.spec import ELEMENT_BYTES, TensorSpec

CHECK = "check_offsets"


class RaggedGenerator(Generator[Reordering, T]):
    family = Reordering
    # The widest integer that its kernels load.
    word_bytes: ClassVar[int]

    @abstractmethod
    def loops(self, kind: Reordering, emit: Callable[..., None]) -> Loops: ...

    @abstractmethod
    def check(self, batch: Batch) -> None: ...

    @abstractmethod
    def move(self, batch: Batch) -> None: ...

    def words(self, kind: Reordering) -> dict[str, TensorSpec]:
        """Each buffer, as kernels see it."""
        return {
            name: flat_spec(name, ANY_SIZE, f"int{8 * min(nbytes, self.word_bytes)}")
            for name, nbytes in _element_bytes(kind).items()
        }

    def lower(
        self, library: KernelLibrary, kind: Reordering, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """The operands are the `words`, then the `Sizes`. It writes results and faults in place."""
        specs = self.words(kind)
        tensors, sizes = dict(zip(specs, operands)), Sizes(*operands[len(specs) :])

        def launch(dispatch: Dispatch, *names: str) -> None:
            names = (*(name for name in specs if name.endswith("offsets")), *names)

            def emit(b: Builder, *buffers: Buffer) -> None:
                each = {
                    name: max(n // self.word_bytes, 1) for name, n in _element_bytes(kind).items()
                }
                words = {name: Words(b, at.memref, each[name]) for name, at in zip(names, buffers)}
                batch = Batch(b, kind, Sizes(*b.scalars), words)
                with b.when(dispatch.name == CHECK or b.less(batch.faults.index(0), 1)):
                    (self.check if dispatch.name == CHECK else self.move)(batch)

            dispatch = replace(dispatch, operands=tuple(specs[name] for name in names))
            kernel, bound = (
                Launch(None, dispatch, self.loops(kind, emit)),
                [tensors[n] for n in names],
            )
            (tensors[names[-1]],) = library.launch(
                kernel, bound, sizes, workgroups=sizes.workgroups
            )

        launch(Dispatch(CHECK, "compute"), "faults")
        launch(Dispatch(kind.name, "copy", flops=0), "faults", "values", "results")
        return [tensors["results"], tensors["faults"]]

    def module(self, kind: Reordering) -> ir.Module:
        """`main` takes the buffers of `words` in order, an unused arena, and then `Sizes`."""
        module, specs = parse_module(""), self.words(kind).values()
        with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
            buffer, number, index = map(ir.Type.parse, ("!hal.buffer", "i64", "index"))
            parameters = [buffer] * (len(specs) + 1) + [number] * len(Sizes._fields)
            with ir.InsertionPoint(entry := declare_entry(parameters, [buffer] * 2)):
                given = list(entry.arguments)
                (*tensors, faults), counts = zip(*map(_imported, specs, given))
                zero = flow.tensor_splat(
                    builtin_type([1], "int32"), arith.constant(faults.type.element_type, 0), []
                )
                cleared = flow.tensor_update(
                    faults, counts[-1:], [arith.constant(index, 0)], zero, []
                )
                sizes = [arith.index_cast(index, size) for size in given[len(specs) + 1 :]]
                library = KernelLibrary(module.operation, self.target)
                written = self.lower(library, kind, None, [*tensors, cleared, *sizes])
                exported = [
                    hal.tensor_export(buffer, each, ir.TypeAttr.get(each.type), [count])
                    for each, count in zip(written, counts[-2:])
                ]
                ir.Operation.create("util.return", [], exported)
        return module


def _element_bytes(kind: Reordering) -> dict[str, int]:
    every = {"offsets": kind.offset_bytes, "values": kind.value_bytes}
    every |= {"reordered_offsets": kind.offset_bytes, "batch_offsets": 4}
    every |= {"results": kind.value_bytes, "faults": 4}
    return {name: nbytes for name, nbytes in every.items() if nbytes}


def _imported(spec: TensorSpec, buffer: ir.Value) -> tuple[ir.Value, ir.Value]:
    """With its length. Results are consumed: with `hal.tensor.alias`, IREE would copy these."""
    nbytes, kind = hal.buffer_length(buffer), tensor_type(spec)
    count = arith.divui(nbytes, arith.constant(nbytes.type, ELEMENT_BYTES[spec.dtype]))
    written = spec.name in ("results", "faults")
    return hal.tensor_import(kind, buffer, ir.TypeAttr.get(kind), [count], consume=written), count
