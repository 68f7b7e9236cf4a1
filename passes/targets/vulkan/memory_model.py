"""Moves a module with cooperative matrices to Vulkan's memory model, which they require.

IREE leaves it under GLSL's, in which a barrier publishes all of shared memory. In Vulkan's, the
barrier has to say so, and it covers only the accesses that are marked as not private.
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


def use_vulkans_memory_model(module: ir.Operation) -> None:
    """Amend a `spirv.module`, if it has cooperative matrices."""
    if "CooperativeMatrixKHR" not in str(module.attributes["vce_triple"]):
        return

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "spirv.ControlBarrier":
            op.attributes["memory_semantics"] = ir.Attribute.parse(_PUBLISHING)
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
