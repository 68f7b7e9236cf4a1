"""The PTX version that each target and instruction needs. A driver refuses a lower one."""

import re
from collections.abc import Iterable

from stridewise.errors import SimulationError
from stridewise.runtime_bench.simulator.linker import Instruction
from stridewise.runtime_bench.simulator.operands import Register
from stridewise.runtime_bench.simulator.syntax import Module

_TARGETS = {"sm_70": 60, "sm_72": 61, "sm_75": 63, "sm_80": 70, "sm_86": 71, "sm_87": 74}
_TARGETS |= {"sm_88": 73, "sm_89": 78, "sm_90": 78, "sm_90a": 80, "sm_100": 86, "sm_101": 86}
_TARGETS |= {"sm_103": 88, "sm_110": 90, "sm_120": 87, "sm_121": 88}
_FAMILIES = 88
# These forms need a later version than their first target does. The patterns match `_form`.
_OPCODES = {
    re.compile(pattern): version
    for pattern, version in {
        r"ldmatrix|mma\.": 65,
        r"cvt\.f32\.bf16": 71,
        r"cp\.async.* predicate": 75,
        r"cvt\..*(e4m3|e5m2).* sm_89": 81,
        r".*param::": 83,
        r"(min|max)\..*f32 4": 88,
        r"tanh\.|ex2\..*f16": 70,
        r"(min|max)\..*xorsign": 72,
        r".*\.(L1::|L2::)": 74,
        r"bmsk|szext": 76,
        r".*::cta|.*\.cta\.(sync|arrive|red)|movmatrix|cvt\..*(e4m3|e5m2)": 78,
        r"elect|fence\.proxy\.async|(add|min|max)\..*[su]16x2|(min|max).*\.relu": 80,
        r"(atom|red)\..*\.v[248]|cvt\..*satfinite.*(tf32|bf16|f16)(x2)?\.f32": 81,
        r"mma\..*(e4m3|e5m2)|wgmma\..*(u8\.s8|s8\.u8)": 84,
        r"mma\..*(m16n8k16.*(e4m3|e5m2)|\.f16\.e[45])": 87,
        r"(ld|st)\..*\.(v8\.[a-z]32|v4\.[a-z]64)": 88,
    }.items()
}


def check_version(module: Module, instructions: Iterable[Instruction]) -> None:
    """Raise if the module's `.version` is too low for its target or for one of the instructions."""
    target, own = module.target, f"but the .version is {module.version / 10}"
    needed = _TARGETS.get(target) or _TARGETS.get(target.rstrip("af"), 0)
    if (needed := max(needed, _FAMILIES * target.endswith("f"))) > module.version:
        raise SimulationError(f".target {target} needs PTX {needed / 10}, {own}")
    later = {pattern: version for pattern, version in _OPCODES.items() if version > module.version}
    for form, instruction in {_form(each, target): each for each in instructions}.items():
        if versions := [version for pattern, version in later.items() if pattern.match(form)]:
            problem = f"{instruction.opcode} needs PTX {max(versions) / 10}, {own}"
            raise instruction.statement.error(problem)


def _form(instruction: Instruction, target: str) -> str:
    """Return the opcode, the operand count, whether the last is a predicate, and the target."""
    operands = instruction.operands
    is_predicate = any(isinstance(last, Register) and last.bits == 1 for last in operands[-1:])
    return f"{instruction.opcode} {len(operands)}{' predicate' * is_predicate} {target}"
