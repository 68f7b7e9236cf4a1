"""Asks the driver to keep NaN, infinities and signed zeros, which IREE's modules leave open.

Without this a driver may fold `x * 0` and `x - x` to 0. Vulkan's Roadmap 2022 profile requires it.
"""

import re

from iree.compiler import ir

from stridewise.passes.ir.modules import children
from stridewise.passes.targets.vulkan.requirements import require

_MODE = "SignedZeroInfNanPreserve"


def preserve_special_values(module: ir.Operation) -> None:
    """Add the execution mode, with its capability, to each entry point of a `spirv.module`."""
    widths = (32, 64) if re.search(r"\bFloat64\b", str(module.attributes["vce_triple"])) else (32,)
    with module.context, module.location:
        require(module, _MODE, "SPV_KHR_float_controls")
        for entry in [*children(module, "spirv.EntryPoint")]:
            for bits in widths:
                attributes = {
                    "fn": entry.attributes["fn"],
                    "execution_mode": ir.Attribute.parse(f"#spirv.execution_mode<{_MODE}>"),
                    "values": ir.Attribute.parse(f"[{bits} : i32]"),
                }
                end = ir.InsertionPoint(module.regions[0].blocks[0])
                ir.Operation.create("spirv.ExecutionMode", attributes=attributes, ip=end)


def forbid_reassociation(module: ir.Operation) -> None:
    """Decorate arithmetic as exact, or Mesa folds `x - x` to 0 and `(x + y) - y` to `x`.

    This costs the GEMMs nothing, since they ask for their fused multiply-adds.
    """

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in ("spirv.FAdd", "spirv.FSub", "spirv.FMul", "spirv.FDiv"):
            op.attributes["no_contraction"] = ir.UnitAttr.get(op.context)
        return ir.WalkResult.ADVANCE

    module.walk(visit)


def hide_zeros(module: ir.Operation) -> None:
    """Restate `x * 0` and `x + 0`, which Mesa's software driver folds whatever the mode says."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in ("spirv.FMul", "spirv.FAdd") and any(map(_is_zero, op.operands)):
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    for op in found:
        x, zero = sorted(op.operands, key=_is_zero)
        with ir.InsertionPoint(op), op.location:
            if op.name == "spirv.FMul":
                same = _emit("FMul", x.type, _emit("FSub", x.type, x, x), x)
            else:
                is_zero = _emit("FOrdEqual", ir.IntegerType.get_signless(1), x, zero)
                same = _emit("Select", x.type, is_zero, zero, x)
        op.result.replace_all_uses_with(same)
        op.erase()


def _is_zero(value: ir.Value) -> bool:
    """Return whether a value is the scalar constant +0."""
    if getattr(value.owner, "name", None) != "spirv.Constant":
        return False
    known = value.owner.attributes["value"]
    return isinstance(known, ir.FloatAttr) and str(known.value) == "0.0"


def _emit(name: str, kind: ir.Type, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(f"spirv.{name}", [kind], list(operands)).result
