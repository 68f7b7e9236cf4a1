"""The iree-compile flags for a GPU.

All but ROCm devices are spelled out in full. IREE's named targets lack sm_90 and sm_100, give
sm_86 more shared memory than it has, and assume a subgroup size that the device may not have.
"""

from stridewise.passes.gpu_targets import ptx_architecture, ptx_version
from stridewise.passes.targets import GpuTarget

_MATRIX_FLAGS = (
    # Otherwise strided convolutions fail with "padding must be non-negative".
    "--iree-codegen-llvmgpu-igemm-pad-convolution=false",
    # Otherwise the pad in a matrix kernel becomes a copy of the whole tensor to shared memory.
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
)

_MMA_SYNC = {
    "float16": "<NV_MMA_SYNC_F32_16x8x16_F16>",
    "bfloat16": "<NV_MMA_SYNC_F32_16x8x16_BF16>",
}
_ARITHMETIC = ("fp64", "fp16", "int64", "int16", "int8")


def gpu_flags(target: GpuTarget) -> list[str]:
    if target.backend == "cuda":
        return [_cuda_device(target), *_MATRIX_FLAGS]
    if target.backend == "rocm":
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.arch}", *_MATRIX_FLAGS]
    if target.backend == "vulkan":
        return [_vulkan_device(target)]
    # Apple's compiler exists only on macOS, so the binary holds source, built when it is loaded.
    return [_metal_device(target), "--iree-metal-compile-to-metallib=false"]


def _cuda_device(target: GpuTarget) -> str:
    abilities = (
        f"compute = fp32|int32|{'|'.join(_ARITHMETIC)}, storage = b64|b32|b16|b8, "
        "subgroup = shuffle|arithmetic, dot = dp4xi8toi32"
    )
    if instructions := [name for half, name in _MMA_SYNC.items() if half in target.matrix_types]:
        abilities += f", mma = [{', '.join(instructions)}]"
    gpu = _gpu(target, ptx_architecture(target), f"+ptx{ptx_version(target)}", abilities)
    return _device("cuda", "cuda", "cuda-nvptx-fb", gpu)


def _vulkan_device(target: GpuTarget) -> str:
    has = set(target.features)
    compute = ["fp32", "int32", *(kind for kind in _ARITHMETIC if kind in has)]
    storage = ["b32", *(f"b{bits}" for bits in (16, 8) if f"storage{bits}" in has)]
    storage += ["b64"] if has & {"fp64", "int64"} else []
    subgroup = "shuffle|arithmetic" if "subgroups" in has else "none"
    abilities = (
        f"compute = {'|'.join(compute)}, storage = {'|'.join(storage)}, subgroup = {subgroup}"
    )
    # A vendor's name would turn on heuristics that assume that vendor's subgroup size.
    gpu = _gpu(target, "generic", "spirv:v1.6,cap:Shader", abilities)
    return _device("vulkan", "vulkan-spirv", "vulkan-spirv-fb", gpu)


def _metal_device(target: GpuTarget) -> str:
    abilities = (
        "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
        "subgroup = shuffle|arithmetic, dot = dp4xi8toi32"
    )
    # IREE's own target is SPIR-V 1.3, in which one condition cannot select between vectors.
    gpu = _gpu(target, "apple", "spirv:v1.4,cap:Shader", abilities)
    return _device("metal", "metal-spirv", "metal-msl-fb", gpu)


def _gpu(target: GpuTarget, arch: str, features: str, abilities: str) -> str:
    threads = target.workgroup_threads
    return (
        f'#iree_gpu.target<arch = "{arch}", features = "{features}", wgp = <{abilities}, '
        f"subgroup_size_choices = [{target.subgroup_size}], "
        f"max_workgroup_sizes = [{threads}, {threads}, 64], "
        f"max_thread_count_per_workgroup = {threads}, "
        f"max_workgroup_memory_bytes = {target.shared_memory_bytes}, "
        f"max_workgroup_counts = {list(target.workgroup_counts)}>>"
    )


def _device(driver: str, backend: str, binary_format: str, gpu: str) -> str:
    executable = (
        f'#hal.executable.target<"{backend}", "{binary_format}", '
        f"{{iree_codegen.target_info = {gpu}}}>"
    )
    return (
        f'--iree-hal-target-device=gpu=#hal.device.target<"{driver}", [{executable}]> : !hal.device'
    )
