"""`stridewise devices`."""


def devices() -> None:
    """List the devices here, and say why a driver has none."""
    from stridewise.runtime_bench.runtime.devices import list_devices

    found = list_devices()
    width = max(len(device.uri) for device in found)
    for device in found:
        print(f"{device.uri:{width}}  {device.name or f'unavailable: {device.problem}'}")
