"""Flattens a kernel into one list of instructions, with names resolved and calls inlined."""

import re
from collections import ChainMap
from dataclasses import dataclass, field

from stridewise.runtime_bench.simulator import syntax
from stridewise.runtime_bench.simulator.lanes import Fault, round_up
from stridewise.runtime_bench.simulator.operands import (
    CARRY,
    AddressOperand,
    Label,
    Literal,
    NameOperand,
    Operand,
    Register,
    VectorOperand,
    literal,
)
from stridewise.runtime_bench.simulator.special_registers import SPECIAL_REGISTERS
from stridewise.runtime_bench.simulator.syntax import Function, Module, PtxVariable, Statement

SHARED_START = 1024
"""The driver reserves the first kilobyte of a block's shared memory."""
PARAMETERS_START = 1 << 42
_VARIABLES_START, _VARIABLES_APART = 1 << 43, 1 << 32

_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|[^,{\[])+")
_REGISTERS = re.compile(r"\.reg\s*\.(pred|b?[busf](\d+)(x2)?)\s*(.*)", re.DOTALL)
_CALL = re.compile(r"(?:\((.*?)\)\s*,)?\s*([\w$%]+)\s*(?:,\s*\((.*)\))?", re.DOTALL)
_SUM = re.compile(r"([^+-]+)(?:\+|(?=-))(.+)")


@dataclass(frozen=True)
class Instruction:
    """An instruction with resolved operands. `guard` is its predicate, or None."""

    statement: Statement
    guard: Operand
    opcode: str
    operands: tuple[Operand, ...]


@dataclass
class Linked:
    """A kernel's flat instruction list, its registers, and the layout of its memory."""

    instructions: list[Instruction] = field(default_factory=list)
    register_bits: list[int] = field(default_factory=lambda: [CARRY.bits])
    specials: dict[str, Register] = field(default_factory=dict)
    parameters: list[tuple[PtxVariable, int]] = field(default_factory=list)
    variables: list[tuple[PtxVariable, int]] = field(default_factory=list)
    """The variables in global and constant memory, with their addresses."""
    static_shared_end: int = SHARED_START
    dynamic_shared_start: int = SHARED_START
    local_bytes: int = 0


@dataclass(frozen=True)
class _Family:
    """The registers that `%r<count>` declares, each of which gets its index when first used."""

    count: int
    bits: int
    members: dict[str, Register] = field(default_factory=dict)


_Scope = ChainMap[str, Register | NameOperand | Label | _Family]


def link(module: Module, kernel: Function) -> Linked:
    """Resolve a kernel's names, inline its calls, and give its variables their addresses."""
    return _Linker(module).kernel(kernel)


class _Linker:
    def __init__(self, module: Module) -> None:
        self.module, self.linked = module, Linked()
        self.globals: _Scope = ChainMap()
        self.callers: list[str] = []
        self.shared: dict[PtxVariable, NameOperand] = {}

    def kernel(self, kernel: Function) -> Linked:
        self._place_module_variables(kernel)
        scope, address = self.globals.new_child(), PARAMETERS_START
        for parameter in kernel.parameters:
            address = round_up(address, parameter.alignment)
            scope[parameter.name] = NameOperand("param", address)
            self.linked.parameters.append((parameter, address))
            address += parameter.size
        self._function(kernel, scope, None)
        self.linked.instructions.append(Instruction(kernel.body[-1], None, "exit", ()))
        return self.linked

    def _place_module_variables(self, kernel: Function) -> None:
        """Give addresses to the variables that the kernel can reach, dynamic shared memory last."""
        functions, names = [kernel], set[str]()
        for function in functions:
            names.update(re.findall(r"[\w$%]+", " ".join(s.text for s in function.body)))
            functions += [
                f for f in self.module.functions.values() if f.name in names and f not in functions
            ]
        used = [v for v in self.module.variables.values() if v.name in names]
        dynamic = [v for v in used if v.space == "shared" and v.external]
        for variable in used:
            if variable not in dynamic:
                self.globals[variable.name] = self._place(variable)
        for function in functions:
            for statement in function.body:
                if statement.text.startswith(".shared"):
                    self._place(syntax.variable(statement))
        alignment = max([16, *(v.alignment for v in dynamic)])
        start = round_up(self.linked.static_shared_end, alignment)
        self.linked.dynamic_shared_start = start
        self.globals.update({v.name: NameOperand("shared", start) for v in dynamic})

    def _place(self, variable: PtxVariable) -> NameOperand:
        linked = self.linked
        if variable.space == "shared":
            if variable not in self.shared:
                address = round_up(linked.static_shared_end, variable.alignment)
                linked.static_shared_end = address + variable.size
                self.shared[variable] = NameOperand("shared", address)
            return self.shared[variable]
        if variable.space in ("local", "param"):
            # A call's arguments and results live in the thread's local memory.
            address = round_up(linked.local_bytes, variable.alignment)
            linked.local_bytes = address + variable.size
            return NameOperand("local", address)
        address = _VARIABLES_START + len(linked.variables) * _VARIABLES_APART
        linked.variables.append((variable, address))
        return NameOperand(variable.space, address)

    def _function(self, function: Function, scope: _Scope, after: Label | None) -> None:
        if function.name in self.callers:
            raise Fault("recursion is not simulated")
        self.callers.append(function.name)
        labels = _labels_by_scope(function.body)
        scope = scope.new_child(dict(labels[-1]))
        label = Label()
        for number, statement in enumerate(function.body):
            text = statement.text
            try:
                if text == "{":
                    scope = scope.new_child(dict(labels[number]))
                elif text == "}":
                    scope = scope.parents
                elif text.endswith(":"):
                    label = self._label(text[:-1].strip(), scope)
                    label.position = len(self.linked.instructions)
                elif text.startswith(".branchtargets"):
                    label.table = [self._label(n, scope) for n in re.findall(r"[\w$%]+", text)[1:]]
                elif text.startswith("."):
                    self._declare(statement, scope)
                else:
                    self._instruction(statement, scope, after)
            except Fault as fault:
                raise statement.error(str(fault)) from None
        self.callers.pop()

    def _declare(self, statement: Statement, scope: _Scope) -> None:
        found = _REGISTERS.fullmatch(statement.text)
        if not found:
            variable = syntax.variable(statement)
            scope[variable.name] = self._place(variable)
            return
        bits = int(found[2] or 1) * (2 if found[3] else 1)
        if bits > 64:
            raise Fault("registers of more than 64 bits are not simulated")
        for name, count in re.findall(r"([\w$%]+)\s*(?:<\s*(\d+)\s*>)?", found[4]):
            if count:
                scope[name + "<>"] = _Family(int(count), bits)
            else:
                scope[name] = self._new_register(bits)

    def _new_register(self, bits: int) -> Register:
        self.linked.register_bits.append(bits)
        return Register(len(self.linked.register_bits) - 1, bits)

    def _instruction(self, statement: Statement, scope: _Scope, after: Label | None) -> None:
        found = _INSTRUCTION.fullmatch(statement.text)
        if not found:
            raise Fault("unknown instruction")
        guard = self._operand("".join(found[1].split()), scope) if found[1] else None
        opcode, emit = found[2], self.linked.instructions.append
        if opcode in ("call", "call.uni"):
            self._call(statement, guard, found[3], scope)
        elif opcode in ("ret", "ret.uni") and after:
            emit(Instruction(statement, guard, "bra", (after,)))
        else:
            texts = _OPERAND.findall("".join(found[3].split()))
            operands = tuple(self._operand(text, scope) for text in texts)
            emit(Instruction(statement, guard, opcode, operands))

    def _call(self, statement: Statement, guard: Operand, text: str, scope: _Scope) -> None:
        found, instructions = _CALL.fullmatch(text), self.linked.instructions
        if found and found[2] == "__assertfail":
            instructions.append(Instruction(statement, guard, "trap", ()))
            return
        if not found or found[2] not in self.module.functions:
            raise Fault("only direct calls of the module's own functions are simulated")
        callee, after = self.module.functions[found[2]], Label()
        formal = callee.results + callee.parameters
        actual = re.findall(r"[\w$%]+", f"{found[1] or ''} {found[3] or ''}")
        if len(formal) != len(actual):
            raise Fault(f"{callee.name} has {len(formal)} parameters and results")
        if isinstance(guard, Register):
            otherwise = Register(guard.index, guard.bits, not guard.negated)
            instructions.append(Instruction(statement, otherwise, "bra", (after,)))
        passed = {variable.name: self._name(name, scope) for variable, name in zip(formal, actual)}
        self._function(callee, self.globals.new_child(dict(passed)), after)
        after.position = len(instructions)

    def _operand(self, text: str, scope: _Scope) -> Operand:
        if "|" in text:
            return VectorOperand(tuple(self._operand(part, scope) for part in text.split("|")))
        if text.startswith("{"):
            parts = text[1:-1].split(",")
            return VectorOperand(tuple(self._operand(part, scope) for part in parts))
        if text.startswith("["):
            return self._address(text[1:-1], scope)
        if text == "_":
            return None
        if text == "WARP_SZ":
            return Literal(32)
        if not text or text[0] in "-+.0123456789":
            return literal(text)
        if text.startswith("!") and isinstance(found := self._name(text[1:], scope), Register):
            return Register(found.index, found.bits, negated=True)
        if "+" in text or "[" in text:
            address = self._address(text, scope)
            if isinstance(address.base, NameOperand):
                return NameOperand(address.base.space, address.base.address + address.offset)
        return self._name(text, scope)

    def _address(self, text: str, scope: _Scope) -> AddressOperand:
        found = _SUM.fullmatch(text)
        base = self._operand(found[1], scope) if found else self._name_or_number(text, scope)
        offset = sum(int(literal(term).value) for term in found[2].split("+")) if found else 0
        if isinstance(base, Literal):
            return AddressOperand(None, int(base.value) + offset)
        if not isinstance(base, Register | NameOperand):
            raise Fault(f"{text} is no address")
        return AddressOperand(base, offset)

    def _name_or_number(self, text: str, scope: _Scope) -> Operand:
        return literal(text) if text[:1].isdigit() else self._name(text, scope)

    def _label(self, name: str, scope: _Scope) -> Label:
        found = scope.get(name)
        if not isinstance(found, Label):
            raise Fault(f"{name} is no label")
        return found

    def _name(self, name: str, scope: _Scope) -> Register | NameOperand | Label:
        stem = name.rstrip("0123456789")
        for names in scope.maps:
            found = names.get(name) or names.get(stem + "<>")
            if isinstance(found, _Family):
                if name in found.members:
                    return found.members[name]
                if name != stem and int(name[len(stem) :]) < found.count:
                    return found.members.setdefault(name, self._new_register(found.bits))
            elif found:
                return found
        if name not in SPECIAL_REGISTERS:
            raise Fault(f"{name} is not declared, or is a special register that is not simulated")
        if name not in self.linked.specials:
            self.linked.specials[name] = self._new_register(32)
        return self.linked.specials[name]


def _labels_by_scope(body: list[Statement]) -> dict[int, dict[str, Label]]:
    """Return each scope's labels, keyed by the index of its opening brace, or -1 for the body."""
    labels: dict[int, dict[str, Label]] = {-1: {}}
    opened = [-1]
    for number, statement in enumerate(body):
        if statement.text == "{":
            opened.append(number)
            labels[number] = {}
        elif statement.text == "}":
            opened.pop()
        elif statement.text.endswith(":"):
            labels[opened[-1]][statement.text[:-1].strip()] = Label()
    return labels
