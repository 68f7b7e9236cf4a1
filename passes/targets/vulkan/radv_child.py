"""Creates one compute pipeline on a Vulkan device, and prints what the driver says of it as JSON.

It runs as a script, with only the standard library: `radv_child.py FAMILY LANES MODULE ENTRY`.
Nothing is destroyed, since the process then ends.
"""

import ctypes
import json
import struct
import sys
from ctypes import byref, c_uint32, c_void_p
from typing import Any

# These are values of VkStructureType.
_APPLICATION, _INSTANCE, _QUEUE, _DEVICE, _MODULE, _STAGE = 0, 1, 2, 3, 16, 18
_COMPUTE_PIPELINE, _PIPELINE_LAYOUT, _SET_LAYOUT, _SUBGROUP_SIZE = 29, 30, 32, 1000225001
_FEATURES, _EXECUTABLE, _STATISTIC, _REPRESENTATION = 1000269000, 1000269003, 1000269004, 1000269005
_VULKAN_1_3, _COMPUTE, _STORAGE_BUFFER, _CAPTURE_ALL = 0x403000, 0x20, 7, 0xC0
_BINDINGS, _PUSH_CONSTANT_BYTES = 32, 256
# A statistic and a representation both have a name, a description, a kind and then their value.
_STATISTIC_FORM, _REPRESENTATION_FORM = "IP256s256sIQ", "IP256s256sINP"

_alive: list[ctypes.Array[ctypes.c_char]] = []


def _place(data: bytes) -> int:
    """Return the address of a lasting copy of `data`, which a zero follows."""
    _alive.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(_alive[-1])


def _new(form: str, *fields: object) -> int:
    return _place(struct.pack(form, *fields))


def _call(function: Any, *arguments: Any) -> None:
    words = (c_void_p(each) if isinstance(each, int) else each for each in arguments)
    if status := function(*words):
        raise SystemExit(f"a Vulkan call failed with status {status}")


def _create(function: Any, *arguments: Any) -> int:
    _call(function, *arguments, None, byref(handle := c_void_p()))
    return handle.value or 0


def _open(vk: ctypes.CDLL, family: str) -> int:
    application = _new("IPPIPII", _APPLICATION, 0, 0, 0, 0, 0, _VULKAN_1_3)
    request = _new("IPIPIPIP", _INSTANCE, 0, 0, application, 0, 0, 0, 0)
    instance, gpu = _create(vk.vkCreateInstance, request), c_void_p()
    _call(vk.vkEnumeratePhysicalDevices, instance, byref(c_uint32(1)), byref(gpu))
    vk.vkGetPhysicalDeviceProperties(gpu, properties := ctypes.create_string_buffer(1024))
    if f"RADV {family.upper()}".encode() not in properties.raw:
        raise SystemExit(f"the driver does not pose as {family}")
    queue = _new("IPIIIP", _QUEUE, 0, 0, 0, 1, _new("f", 1))
    features = _new("IPI", _FEATURES, 0, 1)
    extensions = _new("P", _place(b"VK_KHR_pipeline_executable_properties"))
    request = _new("IPIIPIPIPP", _DEVICE, features, 0, 1, queue, 0, 0, 1, extensions, 0)
    return _create(vk.vkCreateDevice, gpu, request)


def _pipeline(vk: ctypes.CDLL, device: int, code: bytes, entry: str, lanes: int) -> int:
    each = (struct.pack("IIIIP", n, _STORAGE_BUFFER, 1, _COMPUTE, 0) for n in range(_BINDINGS))
    request = _new("IPIIP", _SET_LAYOUT, 0, 0, _BINDINGS, _place(b"".join(each)))
    sets = _new("Q", _create(vk.vkCreateDescriptorSetLayout, device, request))
    constants = _new("III", _COMPUTE, 0, _PUSH_CONSTANT_BYTES)
    request = _new("IPIIPIP", _PIPELINE_LAYOUT, 0, 0, 1, sets, 1, constants)
    layout = _create(vk.vkCreatePipelineLayout, device, request)
    request = _new("IPINP", _MODULE, 0, 0, len(code), _place(code))
    module = _create(vk.vkCreateShaderModule, device, request)
    size = _new("IPI", _SUBGROUP_SIZE, 0, lanes)
    stage = struct.pack("IPIIQPP", _STAGE, size, 0, _COMPUTE, module, _place(entry.encode()), 0)
    head = struct.pack("IPI0P", _COMPUTE_PIPELINE, 0, _CAPTURE_ALL)
    request = _place(head + stage + struct.pack("QQi", layout, 0, -1))
    return _create(vk.vkCreateComputePipelines, device, 0, 1, request)


def _describe(vk: ctypes.CDLL, device: int, pipeline: int) -> dict[str, Any]:
    executable = _new("IPQI", _EXECUTABLE, 0, pipeline, 0)
    vk.vkGetDeviceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 4)

    def ask(what: str, form: str, *rows: tuple[object, ...]) -> list[tuple[Any, ...]]:
        name, count = f"vkGetPipelineExecutable{what}KHR".encode(), c_uint32(len(rows))
        at = _place(b"".join(struct.pack(form, *row) for row in rows))
        _call(vk.vkGetDeviceProcAddr(c_void_p(device), name), device, executable, byref(count), at)
        answer = ctypes.string_at(at, count.value * struct.calcsize(form))
        return list(struct.iter_unpack(form, answer))

    def text(raw: bytes) -> str:
        return raw.partition(b"\0")[0].decode()

    statistics = ask("Statistics", _STATISTIC_FORM, *[(_STATISTIC, 0, b"", b"", 0, 0)] * 64)
    # The first call gives each text's size, and the second fills it in.
    texts = "InternalRepresentations", _REPRESENTATION_FORM
    sized = ask(*texts, *[(_REPRESENTATION, 0, b"", b"", 0, 0, 0)] * 8)
    filled = ask(*texts, *((*row[:-1], _place(bytes(row[-2]))) for row in sized))
    listings = {text(row[2]): ctypes.string_at(row[-1]).decode() for row in filled}
    numbers = {text(row[2]): row[-1] for row in statistics}
    return {"statistics": numbers, "assembly": listings.get("Assembly")}


def main(family: str, lanes: str, path: str, entry: str) -> None:
    """Print the statistics and the assembly of the kernel `entry` in the SPIR-V file `path`."""
    vk = ctypes.CDLL("libvulkan.so.1")
    device = _open(vk, family)
    with open(path, "rb") as file:
        pipeline = _pipeline(vk, device, file.read(), entry, int(lanes))
    print(json.dumps(_describe(vk, device, pipeline)))


if __name__ == "__main__":
    main(*sys.argv[1:])
