"""Describes the CUDA and HIP devices. torch calls both "cuda", and numbers them as IREE does."""

from dataclasses import replace

import torch

from stridewise.errors import DeviceError, StridewiseError
from stridewise.passes.gpu_targets import named_gpu_target, nearest_cuda_architecture
from stridewise.runtime_bench.runtime import devices
from stridewise.runtime_bench.runtime.gpu import Gpu


def uri_of(place: torch.device) -> str:
    """The device that works on tensors where they are."""
    driver = "hip" if torch.version.hip else "cuda"
    return f"{driver}://{place.index or 0}" if place.type == "cuda" else "cpu"


def torch_gpu(uri: str) -> Gpu:
    """The device at `uri`, or torch's current one if it names only the driver."""
    driver = devices.driver_of(uri)
    built_for = torch.version.hip if driver == "hip" else torch.version.cuda
    if not built_for or not torch.cuda.is_available():
        why = "finds none" if built_for else "was built without support for one"
        raise DeviceError(f"there is no {driver} device: torch {torch.__version__} {why}")
    index = _index(driver, uri)
    card = torch.cuda.get_device_properties(index)
    if driver == "hip":
        arch = card.gcnArchName.partition(":")[0]
    else:
        arch = nearest_cuda_architecture(10 * card.major + card.minor)
    try:
        target = named_gpu_target(devices.BACKENDS[driver], arch)
    except StridewiseError as error:
        raise DeviceError(f"{card.name} is not supported: {error}") from None
    shared = getattr(card, "shared_memory_per_block_optin", 0) or target.shared_memory_bytes
    target = replace(
        target,
        processors=card.multi_processor_count,
        shared_memory_bytes=shared,
        device_name=card.name,
    )
    place = torch.device("cuda", index)
    return Gpu(f"{driver}://{index}", card.name, target, card.L2_cache_size, place)


def _index(driver: str, uri: str) -> int:
    path = uri.partition("://")[2]
    if not path:
        return torch.cuda.current_device()
    if path.isdecimal():
        paths = [str(index) for index in range(torch.cuda.device_count())]
    else:
        paths = [d["path"] for d in devices.open_driver(driver).query_available_devices()]
    if path not in paths:
        raise DeviceError(f"there is no device {uri}: `stridewise devices` lists those here")
    return paths.index(path)
