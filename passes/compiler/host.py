"""Generates, from a launch plan, the host program that IREE's runtime runs: MLIR in its HAL.

We generate it because IREE's own scheduling of a whole model takes longer than compiling its
kernels does.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT, stage_entry
from stridewise.core.plan import ArenaBlock, LaunchPlan, Step, block_starts
from stridewise.core.sizes import Symbol, is_static
from stridewise.core.weights import SCOPE
from stridewise.passes.compiler.arena import arrange
from stridewise.passes.compiler.kernels import KernelBinary
from stridewise.passes.ir.index import UNBOUNDED, Index, IndexMath, round_up
from stridewise.passes.ir.modules import parse_module, region_of_new
from stridewise.passes.targets.base import Backend

# Loading runs in stages that read about this many bytes of weights. After each stage, the weights
# that were read only to be packed are freed.
_STAGE_BYTES = 2**26
_USAGE = "Transfer|DispatchStorage"
_CATEGORIES = 'categories("Transfer|Dispatch") affinity(%any)'
_DEVICE = "%device : !hal.device"
_PROLOGUE = f"""
%any = arith.constant -1 : i64
%start = arith.constant 0 : i64
%for_ever = arith.constant -1 : i32
%zero = arith.constant 0 : index
%now = util.null : !hal.fence
%device = hal.devices.get %zero : !hal.device
%kind = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
%usage = hal.buffer_usage<"{_USAGE}"> : i32
%lasting = hal.buffer_usage<"{_USAGE}|SharingImmutable"> : i32
"""
_BARRIER = (
    'hal.command_buffer.execution_barrier<{} : !hal.command_buffer> source("Dispatch|Transfer|'
    'CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")'
)
# A buffer as an operand, with its type, and an offset in it.
_Place = tuple[str, Any]


class _Function:
    """The body of a function, as lines of MLIR. `once` reuses a value that is defined already."""

    def __init__(self, numbers: Mapping[Any, str] | None = None) -> None:
        self.lines, self._names, self._numbers = [_PROLOGUE], dict[str, str](), numbers or {}

    def new(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def once(self, text: str) -> str:
        return self._names.get(text) or self._names.setdefault(text, self.new(text))

    def index(self, number: Any) -> str:
        return self._numbers.get(number) or self.once(f"arith.constant {number} : index")

    def load(self, name: str, kind: str) -> str:
        return self.once(f"util.global.load immutable @{name} : {kind}")

    @contextmanager
    def unless_negative(self, margins: Sequence[int]) -> Iterator[None]:
        """Make the lines that are written in the block run only if no margin is negative."""
        if not margins:
            yield
            return
        least = functools.reduce(
            lambda a, b: self.once(f"arith.minsi {a}, {b} : index"), map(self.index, margins)
        )
        holds, outer = self.once(f"arith.cmpi sge, {least}, %zero : index"), dict(self._names)
        self.lines.append(f"scf.if {holds} {{")
        yield
        self.lines.append("}")
        self._names = outer

    def allocate(self, nbytes: int) -> str:
        allocator = self.once(f"hal.device.allocator<{_DEVICE}> : !hal.allocator")
        return self.new(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> affinity(%any) type(%kind) "
            f"usage(%usage) : !hal.buffer{{{self.index(max(nbytes, 1))}}}"
        )

    def queue(self, op: str, rest: str, results: str = "") -> None:
        """Emit a queue op on the device, and a wait for it to finish."""
        fence = self.new(f'hal.fence.create device({_DEVICE}) flags("None") : !hal.fence')
        self.lines.append(
            f"{results}{op}<{_DEVICE}> affinity(%any) wait(%now) signal({fence}) {rest}"
        )
        status = self.new(
            f'hal.fence.await until([{fence}]) timeout_millis(%for_ever) flags("None") : i32'
        )
        self.lines.append(f'util.status.check_ok {status}, "the device failed"')

    def ended(self, header: str) -> str:
        return "\n".join([f"{header} {{", *self.lines, "util.return", "}"])


class Host:
    """Writes the host program for a launch plan.

    Its initializers load the kernels and the weights, and run the load-time steps. Its entry point
    takes the call's tensors that are not empty, the arena, and each symbol's value. Each of the
    plan's stages has an entry point too, which takes only the tensors that the stage uses.
    """

    def __init__(
        self, plan: LaunchPlan, kernels: Mapping[str, KernelBinary], backend: Backend[Any]
    ) -> None:
        self._plan, self._kernels, self._backend = plan, kernels, backend
        self._storages, self._resident = plan.storages, dict.fromkeys(plan.resident)
        # For each resident storage, the global that holds its buffer, and its offset there.
        self._kept: dict[int, tuple[str, int]] = {}
        self._globals: dict[str, str] = {}
        distinct = dict.fromkeys(kernel.binary for kernel in kernels.values())
        self._libraries = {binary: f"library{n}" for n, binary in enumerate(distinct)}

    def text(self, symbols: Sequence[Symbol]) -> str:
        """Return the host program as MLIR text, with the kernels' binaries inside."""
        binaries = [
            f"hal.executable private @{name} {{ hal.executable.binary public {binary} }}"
            for binary, name in self._libraries.items()
        ]
        functions = [self._load_kernels(), *map(self._load_stage, self._stages())]
        functions += self._entries(symbols)
        declared = [f"util.global private @{name} : {kind}" for name, kind in self._globals.items()]
        return "\n".join([*binaries, *declared, *functions])

    def _keep(self, f: _Function, value: str, kind: str, name: str | None = None) -> str:
        """Store a value in a new global, and return that global's name."""
        self._globals[name := name or f"kept{len(self._globals)}"] = kind
        f.lines.append(f"util.global.store {value}, @{name} : {kind}")
        return name

    def _load_kernels(self) -> str:
        f = _Function()
        for text, library in self._libraries.items():
            binary = f"@{library}::{text.partition(' ')[0]}"
            create = f"hal.executable.create device({_DEVICE}) affinity(%any) target({binary})"
            made = f.new(f"{create} : !hal.executable")
            self._keep(f, made, "!hal.executable", f"{library}.loaded")
            for name in (name for name, kernel in self._kernels.items() if kernel.binary == text):
                look_up = f"hal.executable.lookup.function target({made} : !hal.executable)"
                found = f.new(f'{look_up} function({binary}::@"{name}") : i64')
                self._keep(f, found, "i64", f'"{name}.entry"')
        return f.ended("util.initializer")

    def _stages(self) -> Iterator[Sequence[Step]]:
        """Split the load-time steps into stages, each of which becomes one initializer.

        A stage ends only where nothing that it has computed is still needed for loading.
        """
        steps, storages = self._plan.loading, self._storages
        uses = ((n, at) for at, step in enumerate(steps) for n in step.storages)
        last = {n: at for n, at in uses if not storages[n].key}
        first = needed = nbytes = 0
        for at, step in enumerate(steps):
            needed = max(needed, *(last.get(n, 0) for n in step.storages))
            nbytes += sum(storages[n].nbytes for n in step.storages if storages[n].key)
            if needed <= at and nbytes > _STAGE_BYTES and at + 1 < len(steps):
                yield steps[first : at + 1]
                first, nbytes = at + 1, 0
        yield steps[first:]

    def _load_stage(self, steps: Sequence[Step]) -> str:
        """Return an initializer that loads the weights for these steps, and runs the steps."""
        f, alignment, storages = _Function(), self._backend.alignment, self._storages
        used = dict.fromkeys(n for step in steps for n in step.storages)
        pending = (n for n in self._resident if n not in self._kept)
        weights = [n for n in dict.fromkeys((*used, *pending)) if storages[n].key]
        places = self._load_weights(f, weights)
        for n in [n for n in places if n in self._resident and n not in self._kept]:
            buffer, name = places[n][0].split()[0], f'"{storages[n].key}.weight"'
            self._kept[n] = self._keep(f, buffer, "!hal.buffer", name), 0
        lasting = [n for n in used if not storages[n].key and n in self._resident]
        rooms = (round_up(storages[n].nbytes, alignment) for n in lasting)
        starts = [0, *itertools.accumulate(rooms)]
        if lasting:
            name = self._keep(f, pool := f.allocate(starts[-1]), "!hal.buffer")
            self._kept |= {n: (name, start) for n, start in zip(lasting, starts)}
            places |= {n: (_buffer(pool), start) for n, start in zip(lasting, starts)}
        passing = {n: storages[n].nbytes for n in used if n not in places}
        block_of, blocks = arrange((step.storages for step in steps), passing, alignment)
        if block_of:
            spare = f.allocate((starts := block_starts(blocks))[-1])
            places |= {n: (_buffer(spare), starts[block]) for n, block in block_of.items()}
        if steps:
            self._run(f, steps, places)
        return f.ended("util.initializer")

    def _load_weights(self, f: _Function, numbers: Sequence[int]) -> dict[int, _Place]:
        if not (weights := [self._storages[n] for n in numbers]):
            return {}
        scope, *keys = (
            f.new(f'util.buffer.constant : !util.buffer = "{key}"')
            for key in (SCOPE, *(each.key for each in weights))
        )
        entries = ", ".join(
            f"{scope}::{key}[%start] : !hal.buffer{{{f.index(each.nbytes)}}}"
            for key, each in zip(keys, weights)
        )
        results = f"%weights:{len(weights)} = "
        f.queue("io_parameters.load", f"type(%kind) usage(%lasting) {{ {entries} }}", results)
        return {n: (_buffer(f"%weights#{at}"), 0) for at, n in enumerate(numbers)}

    def _entries(self, symbols: Sequence[Symbol]) -> list[str]:
        """Return the entry points, with any functions or initializers that they need."""
        plan = self._plan
        # Drivers refuse empty buffers.
        arguments = [n for n in range(plan.arena) if self._storages[n].nbytes]
        if not plan.cuts or self._backend.records_once:
            return self._entry(ENTRY_POINT, plan.call, arguments, symbols)
        functions, whole = list[str](), _Function()
        for number, (span, used) in enumerate(plan.stages):
            functions += self._entry(name := stage_entry(number), plan.call[span], used, symbols)
            values, kinds = zip(*_parameters(used, symbols))
            whole.lines.append(
                f"util.call @{name}({', '.join(values)}) : ({', '.join(kinds)}) -> ()"
            )
        return [*functions, whole.ended(_header(ENTRY_POINT, arguments, symbols))]

    def _entry(
        self, name: str, steps: Sequence[Step], arguments: Sequence[int], symbols: Sequence[Symbol]
    ) -> list[str]:
        """Return an entry point that runs these steps, after what it needs."""
        storages, count = self._storages, len(arguments) + 1
        header = _header(name, arguments, symbols)
        given = [_buffer(value) for value, _ in _parameters(arguments, ())]
        if symbols:
            f, starts, functions = self._computing_sizes(f"{name}.sizes", steps, symbols)
        else:
            f, starts, functions = _Function(), block_starts(self._plan.blocks), []
        recorded = self._backend.records_once and not symbols and bool(steps)
        buffers = [f"{f.index(n)} : index" for n in range(count)] if recorded else given
        places: dict[int, _Place] = {n: (buffer, 0) for n, buffer in zip(arguments, buffers)}
        for n, storage in enumerate(storages):
            if storage.block is not None:
                places[n] = buffers[-1], starts[storage.block]
        for n, (kept, start) in self._kept.items():
            places[n] = _buffer(f.load(kept, "!hal.buffer")), start
        if not recorded:
            if steps:
                self._run(f, steps, places)
            return [*functions, f.ended(header)]
        how = f'mode("None") {_CATEGORIES} bindings({f.index(count)})'
        commands = self._record(f, steps, places, how)
        kept, call = self._keep(f, commands, "!hal.command_buffer"), _Function()
        lengths = map(call.index, [*(storages[n].nbytes for n in arguments), max(starts[-1], 1)])
        table = ", ".join(f"({buffer})[%zero, {length}]" for buffer, length in zip(given, lengths))
        loaded = call.load(kept, "!hal.command_buffer")
        rest = f'commands({loaded}) bindings([{table}]) flags("None")'
        call.queue("hal.device.queue.execute.indirect", rest)
        return [f.ended("util.initializer"), call.ended(header)]

    def _computing_sizes(
        self, name: str, steps: Sequence[Step], symbols: Sequence[Symbol]
    ) -> tuple[_Function, list[Any], list[str]]:
        """Begin an entry point that first computes its dynamic sizes.

        Return that beginning, the key by which it knows each block's start, and the function that
        it calls.
        """
        numbers: list[int] = []
        for step in steps:
            lengths = (self._storages[n].nbytes for n in step.storages)
            numbers += [*step.grid, *step.constants, *step.margins, *lengths]
        wanted = dict.fromkeys(number for number in numbers if not is_static(number))
        text = _sizes_function(name, symbols, [*wanted], blocks := self._plan.blocks)
        count = len(wanted) + len(blocks)
        starts = [("start", n) for n in range(len(blocks))]
        f = _Function({key: f"%sizes#{n}" for n, key in enumerate((*wanted, *starts))})
        given = ", ".join(f"%size{n}" for n in range(len(symbols)))
        kinds = f"({', '.join(['i64'] * len(symbols))}) -> ({', '.join(['index'] * count)})"
        f.lines.append(f"%sizes:{count} = util.call @{name}({given}) : {kinds}")
        return f, starts, [text]

    def _run(self, f: _Function, steps: Sequence[Step], places: Mapping[int, _Place]) -> None:
        mode = "OneShot" if self._backend.records_once else "OneShot|AllowInlineExecution"
        commands = self._record(f, steps, places, f'mode("{mode}") {_CATEGORIES}')
        f.queue("hal.device.queue.execute", f'commands({commands}) flags("None")')

    def _record(
        self, f: _Function, steps: Sequence[Step], places: Mapping[int, _Place], how: str
    ) -> str:
        """Record the steps in a new command buffer, with a barrier after each, and return it."""
        commands = f.new(f"hal.command_buffer.create device({_DEVICE}) {how} : !hal.command_buffer")
        for margins, alike in itertools.groupby(steps, lambda step: step.margins):
            with f.unless_negative(margins):
                for step in alike:
                    self._dispatch(f, commands, step, places)
        f.lines.append(f"hal.command_buffer.finalize<{commands} : !hal.command_buffer>")
        return commands

    def _dispatch(
        self, f: _Function, commands: str, step: Step, places: Mapping[int, _Place]
    ) -> None:
        library = self._libraries[self._kernels[step.kernel].binary]
        code = f.load(f"{library}.loaded", "!hal.executable")
        entry = f.load(f'"{step.kernel}.entry"', "i64")
        grid = ", ".join(map(f.index, step.grid))
        numbers = [
            f.once(f"arith.index_castui {f.index(n)} : index to i32") for n in step.constants
        ]
        bindings = ", ".join(
            f"({places[s][0]})[{f.index(places[s][1])}, {f.index(self._storages[s].nbytes)}]"
            for s in step.storages
        )
        constants = f"constants([{', '.join(numbers)}])" * bool(numbers)
        f.lines += [
            f"hal.command_buffer.dispatch<{commands} : !hal.command_buffer> target({code} : "
            f"!hal.executable)[{entry}] workgroups([{grid}]) {constants} "
            f'bindings([{bindings}]) flags("None")',
            _BARRIER.format(commands),
        ]


def _buffer(value: str) -> str:
    return f"{value} : !hal.buffer"


def _parameters(arguments: Sequence[int], symbols: Sequence[Symbol]) -> list[tuple[str, str]]:
    """Return the name and the type of each parameter of an entry point."""
    buffers = [(f"%buffer{n}", "!hal.buffer") for n in (*arguments, ".arena")]
    return [*buffers, *((f"%size{n}", "i64") for n in range(len(symbols)))]


def _header(name: str, arguments: Sequence[int], symbols: Sequence[Symbol]) -> str:
    parameters = ", ".join(map(": ".join, _parameters(arguments, symbols)))
    return f"util.func public @{name}({parameters}) attributes {{iree.abi.stub}}"


def _sizes_function(
    name: str, symbols: Sequence[Symbol], sizes: Sequence[int], blocks: Sequence[ArenaBlock]
) -> str:
    """Return an MLIR function from the symbols to `sizes`, followed by each block's start."""
    module = parse_module("")
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        given, index = [ir.IntegerType.get_signless(64)] * len(symbols), ir.IndexType.get()
        kind = ir.FunctionType.get(given, [index] * (len(sizes) + len(blocks)))
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(kind),
            "sym_visibility": ir.StringAttr.get("private"),
        }
        with ir.InsertionPoint(body := region_of_new("util.func", attributes, given)):
            math = IndexMath(dict(zip(symbols, body.arguments)))

            def known(number: Index) -> Index:
                """Return a number as one variable, so that a sum of many does not grow."""
                return math.variable(math.value(number), 0, UNBOUNDED)

            rooms = (ArenaBlock(known(block.nbytes), block.below) for block in blocks)  # type: ignore[arg-type]
            starts = block_starts(rooms, math.max)
            ir.Operation.create("util.return", [], list(map(math.value, (*sizes, *starts))))
    return str(module.body.operations[0])
