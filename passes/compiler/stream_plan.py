"""Reads the launch plan of a program that IREE has scheduled, from its stream dialect."""

from typing import NamedTuple

from iree.compiler import ir

from stridewise.passes.ir.executables import constant_of, entry_of, exports_of
from stridewise.passes.ir.modules import children
from stridewise.passes.plan import CopyStep, FillStep, KernelStep, LaunchPlan, Step, Storage

# A plan's steps run in order, so IREE's own ordering and bookkeeping need no reading.
_WITHOUT_EFFECT = (
    *("arith.constant", "util.buffer.constant", "util.return", "hal.buffer.length"),
    *("stream.yield", "stream.timepoint.join", "stream.timepoint.immediate"),
    *("stream.tensor.export", "stream.resource.dealloca"),
)


class _View(NamedTuple):
    storage: int
    offset: int = 0


class _UnplannableError(Exception):
    """The host program does something that no step can express."""


def plan_of_streams(module: ir.Module, tensor_bytes: list[int]) -> LaunchPlan | None:
    """Return the plan, or None if the host computes, branches or reads a result back.

    `tensor_bytes` has the size of each of the call's inputs and results.
    """
    reader, entry = _StreamReader(module, tensor_bytes), entry_of(module)
    try:
        loading = [
            s for op in children(module.operation, "util.initializer") for s in reader.of(op)
        ]
        passed = [n for n, nbytes in enumerate([*tensor_bytes, 1]) if nbytes]
        reader.views |= dict(zip(entry.regions[0].blocks[0].arguments, map(_View, passed)))
        reader.may_allocate = False
        call = reader.of(entry)
    except (_UnplannableError, KeyError):
        return None
    return LaunchPlan(tuple(reader.storages), tuple(loading), tuple(call))


class _StreamReader:
    def __init__(self, module: ir.Module, tensor_bytes: list[int]) -> None:
        self.storages = [*(Storage("argument", n) for n in tensor_bytes), Storage("arena", 0)]
        # By SSA value, or by the name of a global.
        self.views: dict[ir.Value | str, _View] = {}
        # What a call allocated would be shared by calls on other streams.
        self.may_allocate = True
        self._grids = {export.name: export.grid for export in exports_of(module)}

    def of(self, parent: ir.Operation) -> list[Step]:
        """Return the steps that the ops inside `parent` issue."""
        return [step for op in children(parent) for step in self._visit(op)]

    def _visit(self, op: ir.Operation) -> list[Step]:
        name, views, operands = op.name, self.views, list(op.operands)
        if name == "stream.cmd.execute":
            captured = op.regions[0].blocks[0].arguments
            views |= {inner: views[outer] for inner, outer in zip(captured, operands)}
        if name in ("stream.cmd.execute", "stream.cmd.concurrent", "stream.cmd.serial"):
            return self.of(op)
        if name in ("stream.cmd.dispatch", "stream.cmd.copy", "stream.cmd.fill"):
            return [self._step(op)]
        if name in ("stream.tensor.import", "stream.timepoint.await"):
            views |= {result: views[given] for result, given in zip(op.results, operands)}
        elif name == "stream.resource.subview":
            views[op.result] = self._at(operands[0], operands[2])
        elif name == "util.global.store":
            views[op.attributes["global"].value] = views[operands[0]]
        elif name == "util.global.load":
            views[op.result] = views[op.attributes["global"].value]
        elif name in ("stream.resource.alloca", "stream.resource.alloc"):
            self._add(op.results[0], Storage("constant", _number(operands[0])))
        elif name == "stream.cmd.parameter.load":
            load = op.opview
            for result, key, size in zip(op.results, load.source_keys, load.result_sizes):
                text = key.owner.attributes["value"].value
                self._add(result, Storage("weight", _number(size), text))
        elif name not in _WITHOUT_EFFECT:
            raise _UnplannableError
        return []

    def _step(self, op: ir.Operation) -> Step:
        command = op.opview
        if op.name == "stream.cmd.copy":
            to = self._at(command.target, command.target_offset)
            source = self._at(command.source, command.source_offset)
            return CopyStep(
                (to.storage, source.storage), (to.offset, source.offset), _number(command.length)
            )
        if op.name == "stream.cmd.fill":
            storage, offset = self._at(command.target, command.target_offset)
            width, nbytes = command.value.type.width // 8, _number(command.target_length)
            if width not in (1, 2, 4):
                raise _UnplannableError
            pattern = _number(command.value) % 256**width
            return FillStep((storage,), (offset,), pattern, width, nbytes // width)
        kernel = op.attributes["entry_points"][0].value[-1]
        if not (grid := self._grids[kernel]):
            raise _UnplannableError
        storages, offsets = zip(*map(self._at, command.resources, command.resource_offsets))
        constants = tuple(_number(value) % 2**32 for value in command.uniform_operands)
        return KernelStep(kernel, grid, storages, constants, offsets)

    def _add(self, value: ir.Value, storage: Storage) -> None:
        if not self.may_allocate:
            raise _UnplannableError
        self.views[value] = _View(len(self.storages))
        self.storages.append(storage)

    def _at(self, resource: ir.Value, offset: ir.Value) -> _View:
        storage, start = self.views[resource]
        return _View(storage, start + _number(offset))


def _number(value: ir.Value) -> int:
    is_integer = isinstance(value.type, ir.IntegerType | ir.IndexType)
    if not is_integer or (number := constant_of(value)) is None:
        raise _UnplannableError
    return number
