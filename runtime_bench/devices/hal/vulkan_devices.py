"""Describes the Vulkan devices, from what IREE reports and from the loader for the rest."""

import ctypes
import functools
import itertools
import re
import struct
import sys
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass, replace

from stridewise.core.targets import BYTE_SHAPES, COOPERATIVE_SHAPES, UNSIGNED_MATRICES, GpuTarget
from stridewise.errors import DeviceError
from stridewise.passes.targets.vulkan.targets import vulkan_half_types
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.gpu.session import Gpu

_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}

# Byte offsets in VkPhysicalDeviceProperties, and positions in VkPhysicalDeviceFeatures.
_TYPE, _NAME, _STORAGE_BUFFER_RANGE, _COMPUTE_LIMITS = 16, 20, 324, 512
_CORE_FEATURES = {"fp64": 39, "int64": 40, "int16": 41}
_INSTANCE_CREATE_INFO, _COOPERATIVE_MATRIX_PROPERTIES, _COMPUTE_STAGE = 1, 1000506001, 0x20
# A VkCooperativeMatrixPropertiesKHR has 14 words, with M, N and K from the fifth on. These follow
# them for A and B in f16, sums in f32 that do not saturate, and the scope of a subgroup.
_MATRIX_WORDS, _F16_TO_F32 = 14, (0, 0, 1, 1, 0, 3)
_INT8, _UINT8, _TO_I32 = 3, 7, (5, 5, 0, 3)
_INTEGRATED, _DISCRETE, _VIRTUAL, _CPU = 1, 2, 3, 4
_BEST_FIRST = (_DISCRETE, _INTEGRATED, _VIRTUAL, 0, _CPU)

_REPORTED_FEATURES = {
    "fp16": "shaderFloat16",
    "int8": "shaderInt8",
    "storage16": "storageBuffer16BitAccess",
    "storage8": "storageBuffer8BitAccess",
}
_SHUFFLES_AND_ARITHMETIC = 0x34

# Vulkan reports neither. These are a mid-range GPU's processors, and the largest L2 cache of any.
_ASSUMED_PROCESSORS = {_DISCRETE: 64, _INTEGRATED: 16}
_ASSUMED_CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _Core:
    """The core Vulkan properties and features of a device that IREE does not report."""

    kind: int
    buffer_bytes: int
    shared_memory_bytes: int
    workgroup_counts: tuple[int, ...]
    workgroup_threads: int
    features: tuple[str, ...]
    # The features for its cooperative matrices.
    matrices: tuple[str, ...]


def vulkan_gpu(uri: str) -> Gpu:
    """Return the GPU at `uri`, or the best one if the URI names only the driver."""
    found = _devices()
    if not found:
        raise DeviceError("the vulkan driver found no device")
    path = uri.partition("://")[2]
    if not path:
        return min(found, key=lambda entry: _BEST_FIRST.index(entry[0]))[1]
    for index, (_, gpu) in enumerate(found):
        if uri == gpu.uri or path == str(index):
            return gpu
    raise DeviceError(f"there is no device {uri}: `stridewise devices` lists those here")


def vulkan_mismatch(wanted: GpuTarget, present: GpuTarget) -> str | None:
    """Return why the `present` GPU cannot run a binary for `wanted`, or None if it can."""
    if "subgroups" in wanted.features and wanted.subgroup_size != present.subgroup_size:
        return f"has subgroups of {present.subgroup_size} threads, not {wanted.subgroup_size}"
    missing = sorted(set(wanted.features) - set(present.features))
    return f"lacks {', '.join(missing)}" if missing else None


@functools.cache
def _devices() -> list[tuple[int, Gpu]]:
    driver = drivers.open_driver("vulkan")
    try:
        listed = driver.query_available_devices()
        reports = [(d["path"], driver.dump_device_info(d["device_id"])) for d in listed]
    except (RuntimeError, ValueError) as error:
        reason = drivers.first_line(error)
        raise DeviceError(f"the vulkan driver is unavailable: {reason}") from None
    names = [report.partition("name: ")[2].partition("\n")[0] for _, report in reports]
    with_matrices = {
        n for n, (_, report) in zip(names, reports) if "cooperativeMatrix=yes" in report
    }
    cores, found = _ask_loader(with_matrices) if reports else {}, []
    for name, (path, report) in zip(names, reports):
        if core := cores.get(name):
            found.append((core.kind, _describe(f"vulkan://{path}", name, report, core)))
    return found


def _describe(uri: str, name: str, report: str, core: _Core) -> Gpu:
    facts = dict(re.findall(r"(\w+)=(\w+)", report.partition("\nqueue_families")[0]))
    features = core.features
    features += tuple(ours for ours, key in _REPORTED_FEATURES.items() if facts.get(key) == "yes")
    operations = int(facts["operations"], 16) & _SHUFFLES_AND_ARITHMETIC
    can_pin = int(facts["requiredSubgroupSizeStages"], 16) & _COMPUTE_STAGE
    if can_pin and operations == _SHUFFLES_AND_ARITHMETIC:
        # Lavapipe reports 8x8x8 at any vector width, but crashes on them unless that is 8 lanes.
        is_broken = name.startswith("llvmpipe") and facts["size"] != "8"
        features += ("subgroups", *(() if is_broken else core.matrices))
    target = GpuTarget(
        backend="vulkan",
        arch="-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)", "", name.lower()))),
        subgroup_size=int(facts["size"]),
        shared_memory_bytes=core.shared_memory_bytes,
        workgroup_threads=core.workgroup_threads,
        processors=_ASSUMED_PROCESSORS.get(core.kind, 16),
        half_types=vulkan_half_types(features),
        matrix_types=(),
        features=features,
        workgroup_counts=core.workgroup_counts,
        buffer_bytes=core.buffer_bytes,
        device_name=name,
    )
    software = core.kind == _CPU
    cache_bytes = 0 if software else _ASSUMED_CACHE_BYTES
    return Gpu(uri, name, target, cache_bytes, software=software)


def _ask_loader(with_matrices: set[str]) -> dict[str, _Core]:
    try:
        loader = ctypes.CDLL(_LOADERS.get(sys.platform, "libvulkan.so.1"))
    except OSError as error:
        raise DeviceError(f"the Vulkan loader is unavailable: {error}") from None
    instance, count = c_void_p(), c_uint32()
    request = (c_uint32 * 16)(_INSTANCE_CREATE_INFO)
    if status := loader.vkCreateInstance(request, None, byref(instance)):
        raise DeviceError(f"vkCreateInstance failed with status {status}")
    try:
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        handles = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), handles)
        cores = {}
        for handle in map(c_void_p, handles):
            name, core = _read_core(loader, handle)
            # The loader aborts if it is asked about an extension that the device lacks.
            if name in with_matrices:
                core = replace(core, matrices=_read_matrices(loader, instance, handle))
            cores[name] = core
        return cores
    finally:
        loader.vkDestroyInstance(instance, None)


def _read_core(loader: ctypes.CDLL, handle: c_void_p) -> tuple[str, _Core]:
    properties, features = ctypes.create_string_buffer(1024), (c_uint32 * 64)()
    loader.vkGetPhysicalDeviceProperties(handle, properties)
    loader.vkGetPhysicalDeviceFeatures(handle, features)
    raw = properties.raw
    shared, *counts, threads = struct.unpack_from("5I", raw, _COMPUTE_LIMITS)
    return raw[_NAME:].partition(b"\0")[0].decode(errors="replace"), _Core(
        kind=struct.unpack_from("I", raw, _TYPE)[0],
        buffer_bytes=struct.unpack_from("I", raw, _STORAGE_BUFFER_RANGE)[0],
        shared_memory_bytes=shared,
        # IREE holds these as signed 32-bit integers.
        workgroup_counts=tuple(min(count, 2**31 - 1) for count in counts),
        workgroup_threads=threads,
        features=tuple(name for name, position in _CORE_FEATURES.items() if features[position]),
        matrices=(),
    )


def _read_matrices(loader: ctypes.CDLL, instance: c_void_p, handle: c_void_p) -> tuple[str, ...]:
    loader.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 3)
    name, count = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", c_uint32()
    query = loader.vkGetInstanceProcAddr(instance, name)
    query(handle, byref(count), None)
    entries = (c_uint32 * _MATRIX_WORDS * count.value)()
    for entry in entries:
        entry[0] = _COOPERATIVE_MATRIX_PROPERTIES
    query(handle, byref(count), entries)
    listed = {tuple(entry[4:13]) for entry in entries}
    found = [name for name, shape in COOPERATIVE_SHAPES.items() if shape + _F16_TO_F32 in listed]
    signs = [*itertools.product((_INT8, _UINT8), repeat=2)]
    has = {
        n: [shape + each + _TO_I32 in listed for each in signs] for n, shape in BYTE_SHAPES.items()
    }
    of_bytes = [name for name in has if has[name][0]]
    mixes_signs = bool(of_bytes) and all(all(has[name]) for name in of_bytes)
    return (*found, *of_bytes, *[UNSIGNED_MATRICES] * mixes_signs)
