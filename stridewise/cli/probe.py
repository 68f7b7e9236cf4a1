"""`stridewise probe`: measures a device's peak rates for the roofline model."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import DeviceName, TargetName, complain
from stridewise.core.serialization import to_json
from stridewise.errors import InvalidValueError
from stridewise.files import BUNDLE, check_not_among, check_writable


def probe(
    bundle: Annotated[
        Path | None,
        typer.Argument(metavar="[PROBES.swb]", help="Probes from --output, to run as they are."),
    ] = None,
    target: TargetName = None,
    device: DeviceName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(help="Run nothing, and bundle the probes for a machine with no compiler."),
    ] = None,
) -> None:
    """Measure the device's ceilings, for the roofline of later runs."""
    if output:
        check_not_among(output, [bundle] if bundle else [])
        check_writable(output, BUNDLE)

    from stridewise.core import probing
    from stridewise.formats.bundle import read_artifact, read_index, write_archive
    from stridewise.runtime_bench.devices.registry import device_name, find_target, require_clock
    from stridewise.runtime_bench.measure.known_ceilings import remember
    from stridewise.runtime_bench.measure.probes import measure_ceilings
    from stridewise.runtime_bench.profiles.ceilings_table import ceilings_lines
    from stridewise.runtime_bench.profiles.grid import output_width, print_lines

    require_clock(device, "probing")
    if bundle:
        names = [entry.name for entry in read_index(bundle)]
        if not {probing.FMA, probing.READ, probing.COPY, probing.CHASE} <= set(names):
            raise InvalidValueError(f"{bundle} holds no probes: `probe --output` bundles them")
        artifacts = [read_artifact(bundle, number) for number in range(len(names))]
    else:
        resolved = find_target(target, device)
        if not output:
            device_name(resolved, device)
        from stridewise.passes.compiler.standalone import compile_probes

        artifacts = compile_probes(resolved)
    if output:
        write_archive(output, artifacts)
        complain(f"Compiled, not run. On the device: stridewise probe {output}")
        return
    ceilings = measure_ceilings(artifacts, device)
    remember(ceilings, complain)
    if as_json:
        print(json.dumps(to_json(ceilings), indent=2))
    else:
        print_lines(ceilings_lines(ceilings, output_width()))
