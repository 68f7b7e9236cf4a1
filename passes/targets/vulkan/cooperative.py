"""Supplies what IREE leaves out of a module with cooperative matrices.

- They require Vulkan's memory model. IREE keeps GLSL's, in which a barrier publishes all of shared
  memory. In Vulkan's it has to say so, and covers only accesses that are marked as not private.
- A product of integers takes them as unsigned, whatever their types, unless it says otherwise.
"""

from iree.compiler import ir

from stridewise.passes.targets.vulkan.requirements import require

# The attribute that holds the memory operands of each op that takes a pointer.
_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}
_PUBLISHING = "#spirv.memory_semantics<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"


def complete_cooperative_matrices(module: ir.Operation) -> None:
    """Amend a `spirv.module`, if it has cooperative matrices."""
    if "CooperativeMatrixKHR" not in str(module.attributes["vce_triple"]):
        return

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "spirv.ControlBarrier":
            op.attributes["memory_semantics"] = ir.Attribute.parse(_PUBLISHING)
        elif op.name == "spirv.KHR.CooperativeMatrixMulAdd" and "xi32" in str(op.result.type):
            signed = [f"{n}Signed" for n, each in zip("AB", op.operands) if "si8" in str(each.type)]
            flags = "|".join([*signed, "CSigned", "ResultSigned"])
            operands = ir.Attribute.parse(f"#spirv.cooperative_matrix_operands_khr<{flags}>")
            op.attributes["matrix_operands"] = operands
        elif op.name in _ACCESSES and "Workgroup" in str(op.operands[0].type):
            marked = ir.Attribute.parse("#spirv.memory_access<NonPrivatePointer>")
            op.attributes[_ACCESSES[op.name]] = marked
            if "alignment" in op.attributes:
                del op.attributes["alignment"]
        return ir.WalkResult.ADVANCE

    with module.context:
        require(module, "VulkanMemoryModel", "SPV_KHR_vulkan_memory_model")
        module.attributes["memory_model"] = ir.Attribute.parse("#spirv.memory_model<Vulkan>")
        module.walk(visit)
