"""The reorder as a whole module: a launch that checks the offsets, then one that moves the data."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import ENTRY_POINT
from stridewise.passes.export.program import parse_module
from stridewise.passes.kernels.builder import Builder
from stridewise.passes.kernels.cpu.view import TRANSLATION, CpuBuilder
from stridewise.passes.kernels.gpu.builder import GRID_SIDE, GpuBuilder, translation
from stridewise.passes.kernels.index import UNBOUNDED, Index
from stridewise.passes.kernels.ragged.batch import Batch, Words
from stridewise.passes.kernels.ragged.checking import check_ends, check_on_cpu, check_on_gpu
from stridewise.passes.kernels.ragged.moving import move_on_cpu, move_on_gpu
from stridewise.passes.reordering import GPU_THREADS, Reordering, Sizes
from stridewise.passes.targets import CpuTarget, GpuTarget, Target

CHECK = "check_offsets"

_EXECUTABLE = """
stream.executable private @{name} {{
  stream.executable.export public @{name} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{name}({parameters}) attributes {{
        translation_info = #iree_codegen.translation_info<{translation}>}} {{
      return
    }}
  }}
}}
"""


def reorder_module(kind: Reordering, target: Target) -> ir.Module:
    """`main` takes the buffers of `_buffers` in order, an unused arena, and then `Sizes`."""
    lacks_16_bits = isinstance(target, GpuTarget) and "bfloat16" not in target.half_types
    if kind.value_bytes == 2 and lacks_16_bits:
        raise UnsupportedError(f"{target.name} cannot load or store 16-bit values")
    buffers = _buffers(kind, target)
    read = [name for name in buffers if name.endswith("offsets")]
    bound = {CHECK: [*read, "faults"], kind.name: [*read, "values", "results", "faults"]}
    # Vulkan promises only 128 bytes of constants.
    integer = "index" if isinstance(target, CpuTarget) else "i32"
    how = TRANSLATION if isinstance(target, CpuTarget) else translation(target, GPU_THREADS)
    executables = [
        _EXECUTABLE.format(name=name, parameters=_parameters(names, integer), translation=how)
        for name, names in bound.items()
    ]
    module = parse_module("".join(executables) + _entry_point(kind, buffers, bound, integer))
    with module.context, ir.Location.unknown():
        for executable, (name, names) in zip(module.body, bound.items()):
            inner = executable.regions[0].blocks[0].operations[1]
            body = inner.regions[0].blocks[0].operations[0].regions[0].blocks[0]
            with ir.InsertionPoint.at_block_begin(body):
                used = {each: buffers[each] for each in names}
                _emit(kind, target, used, list(body.arguments), checking=name == CHECK)
        module.operation.verify()
    return module


def _buffers(kind: Reordering, target: Target) -> dict[str, tuple[int, int]]:
    """The bits in each buffer's words, and the words in an element. Not every GPU has 64 bits."""
    widest = 8 if isinstance(target, CpuTarget) else 4
    element_bytes = {
        "offsets": kind.offset_bytes,
        "values": kind.value_bytes,
        "reordered_offsets": kind.offset_bytes,
        "batch_offsets": 4,
        "results": kind.value_bytes,
        "faults": 4,
    }
    return {
        name: (8 * min(nbytes, widest), max(nbytes // widest, 1))
        for name, nbytes in element_bytes.items()
        if nbytes
    }


def _parameters(buffers: Sequence[str], integer: str) -> str:
    bindings = [f"%{name}: !stream.binding" for name in buffers]
    return ", ".join([*bindings, *(f"{name}: {integer}" for name in _numbers(buffers))])


def _numbers(buffers: Sequence[str]) -> list[str]:
    return [*(f"%{name}_count" for name in buffers), *(f"%size_{name}" for name in Sizes._fields)]


def _entry_point(
    kind: Reordering, buffers: dict[str, tuple[int, int]], bound: dict[str, list[str]], integer: str
) -> str:
    """Results are updated in place. With `hal.tensor.alias`, IREE would copy these."""
    typed = {name: f"tensor<?xi{bits}>{{%{name}_words}}" for name, (bits, _) in buffers.items()}
    narrow = "arith.index_cast" if integer == "index" else "arith.trunci"
    lines = [f"%size_{name} = {narrow} %given_{name} : i64 to {integer}" for name in Sizes._fields]
    for name, (bits, _) in buffers.items():
        consume = "consume" if name in ("results", "faults") else ""
        lines += [
            f"%{name}_bytes = hal.buffer.length<%{name}_buffer : !hal.buffer> : index",
            f"%{name}_width = arith.constant {bits // 8} : index",
            f"%{name}_words = arith.divui %{name}_bytes, %{name}_width : index",
            f"%{name}_wide = arith.index_cast %{name}_words : index to i64",
            f"%{name}_count = {narrow} %{name}_wide : i64 to {integer}",
            f"%{name} = hal.tensor.import {consume} %{name}_buffer : !hal.buffer -> {typed[name]}",
        ]

    def dispatch(name: str, faults: str) -> str:
        numbers = _numbers(bound[name])
        operands = [*(f"%{each}" for each in bound[name][:-1]), faults, *numbers]
        kinds = [*(typed[each] for each in bound[name]), *[integer] * len(numbers)]
        return (
            f"flow.dispatch @{name}::@{name}[%workgroups]({', '.join(operands)}) : "
            f"({', '.join(kinds)})"
        )

    lines += [
        "%workgroups = arith.index_cast %given_workgroups : i64 to index",
        "%start = arith.constant 0 : index",
        "%zero = arith.constant 0 : i32",
        "%clear = flow.tensor.splat %zero : tensor<1xi32>",
        "%cleared = flow.tensor.update %clear, %faults[%start] : tensor<1xi32> "
        f"-> %faults as {typed['faults']}",
        f"%checked = {dispatch(CHECK, '%cleared')} -> %cleared{{%faults_words}}",
        f"%moved = {dispatch(kind.name, '%checked')} -> %results{{%results_words}}",
        f"%results_out = hal.tensor.export %moved : {typed['results']} -> !hal.buffer",
        f"%faults_out = hal.tensor.export %checked : {typed['faults']} -> !hal.buffer",
    ]
    parameters = [f"%{name}_buffer: !hal.buffer" for name in (*buffers, "arena")]
    parameters += [f"%given_{name}: i64" for name in Sizes._fields]
    return "\n".join(
        [
            f"util.func public @{ENTRY_POINT}({', '.join(parameters)})",
            "-> (!hal.buffer, !hal.buffer) attributes {iree.abi.stub} {",
            *lines,
            "util.return %results_out, %faults_out : !hal.buffer, !hal.buffer }",
        ]
    )


def _emit(
    kind: Reordering,
    target: Target,
    buffers: dict[str, tuple[int, int]],
    arguments: Sequence[ir.Value],
    checking: bool,
) -> None:
    b: Builder
    b = (
        CpuBuilder(target)
        if isinstance(target, CpuTarget)
        else GpuBuilder(GPU_THREADS, GRID_SIDE, 0)
    )
    bindings, numbers = arguments[: len(buffers)], arguments[len(buffers) :]
    start, words = arith.constant(ir.IndexType.get(), 0), {}
    for (name, (bits, each)), binding, count in zip(buffers.items(), bindings, numbers):
        memref = ir.Type.parse(f"memref<?xi{bits}>")
        if count.type != start.type:
            count = arith.index_castui(start.type, count)
        subspan = ir.Operation.create("stream.binding.subspan", [memref], [binding, start, count])
        words[name] = Words(b, subspan.result, each)
    sizes = Sizes[Index](*(b.variable(n, 0, UNBOUNDED) for n in numbers[len(buffers) :]))
    batch = Batch(b, kind, sizes, words)
    with b.when(checking or b.less(batch.faults.index(0), 1)):
        if isinstance(b, GpuBuilder):
            worker, threads = b.workgroup * GPU_THREADS + b.thread, sizes.workgroups * GPU_THREADS
            (check_on_gpu if checking else move_on_gpu)(batch, worker, threads)
        else:
            assert isinstance(target, CpuTarget)
            worker = b.workgroup_id(UNBOUNDED)
            (check_on_cpu if checking else move_on_cpu)(batch, 4 * target.lanes)
        if checking:
            check_ends(batch, worker)
