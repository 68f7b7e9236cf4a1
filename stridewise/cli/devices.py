"""`stridewise devices`: lists the devices of this machine."""


def devices() -> None:
    """List the devices here, and say why a driver has none."""
    from stridewise.runtime_bench.devices.registry import DEVICES

    found = [each for kind in DEVICES for each in kind(kind.schemes[0]).listed()]
    width = max(len(device.uri) for device in found)
    for device in found:
        print(f"{device.uri:{width}}  {device.name or f'unavailable: {device.problem}'}")
