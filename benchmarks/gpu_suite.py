"""The suite on a GPU, verified and timed beside torch's cuDNN.

`check` does it all on the machine with the GPU. Or else `build` makes a bundle on any machine, and
`run` needs the GPU but no compiler.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from cases import GPU_SCALE, print_means, scaled, suite

import stridewise as sw
from stridewise.passes.archive import read_artifact, read_index, write_archive
from stridewise.passes.artifact import Manifest, Options
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.passes.signatures.tensors import dtype_name, empty
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.registry import device_for, device_name
from stridewise.runtime_bench.devices.torch_gpu import TorchGpuSession
from stridewise.runtime_bench.devices.torch_switches import fair_torch
from stridewise.runtime_bench.devices.torch_trace import device_microseconds
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.environment import describe_environment
from stridewise.runtime_bench.measure.peers import STOCK
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import EAGER, CaseResult
from stridewise.runtime_bench.profiles.store import ProfileWriter

FOLDER = Path(__file__).resolve().parents[1]
TYPES = {"f32": torch.float32, "tf32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
EFFORT = Effort(seconds=0.05, rounds=5)
TRACED_CALLS = 10


@dataclass(frozen=True)
class Outcome:
    signature: sw.ConvSignature
    case: CaseResult
    # cuDNN's kernels by the device's clock, to set beside ours without the cost of calling.
    eager_kernels_us: float | None = None

    @property
    def type(self) -> str:
        return "TF32" if self.case.tf32 else dtype_name(self.signature.dtype)

    @property
    def kernel_speed(self) -> float | None:
        ours, theirs = self.case.kernels_us, self.eager_kernels_us
        return theirs / ours if ours and theirs else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    checking = commands.add_parser("check", help="compile, verify and time the suite")
    checking.set_defaults(command=check, stock=None)
    building = commands.add_parser("build", help="compile the suite into a bundle")
    building.set_defaults(command=build)
    running = commands.add_parser("run", help="verify and time a bundle")
    running.set_defaults(command=run)
    for command in checking, building:
        command.add_argument("--target", default="cuda")
        command.add_argument("--types", nargs="+", choices=TYPES, default=["f32", "f16"])
        command.add_argument("--filter", default="", help="a regular expression for the f32 names")
        command.add_argument("--scale", type=int, default=GPU_SCALE, help="a batch's most growth")
    for command in checking, running:
        command.add_argument("--output", type=Path, help="write the profile to this .swp file")
        command.add_argument("--budget", type=float, default=450, help="seconds to start cases in")
    building.add_argument("--output", type=Path, help="by default, gpu-suite-TARGET.swb")
    building.add_argument("--stock", action="store_true", help="use IREE's own convolutions")
    running.add_argument("bundle", nargs="?", type=Path, help="by default, one that fits the GPU")
    running.add_argument("--stock", type=Path, help="a bundle from build --stock, to time as well")
    arguments = parser.parse_args()
    try:
        raise SystemExit(not arguments.command(arguments))
    except sw.StridewiseError as error:
        raise SystemExit(str(error)) from None


def check(arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        arguments.bundle = Path(folder) / "suite.swb"
        compiled = build(argparse.Namespace(**vars(arguments) | {"output": arguments.bundle}))
        return run(arguments) and compiled


def build(arguments: argparse.Namespace) -> bool:
    from stridewise.passes.compiler.parallel import Task, compile_all
    from stridewise.runtime_bench.devices.registry import find_target

    target = find_target(arguments.target)
    stem = f"{'stock' if arguments.stock else 'gpu'}-suite-{target.name.replace(':', '-')}"
    output = arguments.output or FOLDER / f"{stem}.swb"
    tasks = [
        Task(
            replace(scaled(signature, arguments.scale), dtype=TYPES[name]),
            target,
            Options(stock=bool(arguments.stock), tf32_convs=name == "tf32"),
        )
        for signature in suite(pattern=arguments.filter)
        for name in arguments.types
    ]
    artifacts = []
    for task, result in zip(tasks, compile_all(tasks)):
        if isinstance(result, sw.StridewiseError):
            print(f"{task.source.name}: {result}", flush=True)
        else:
            # Listings would double the size of a file that has to travel.
            manifest = replace(result.manifest, stages=(), listings={})
            artifacts.append(replace(result, manifest=manifest))
    if not artifacts:
        raise SystemExit("no case was compiled")
    write_archive(output, artifacts)
    mebibytes = output.stat().st_size / 2**20
    print(f"{output}: {len(artifacts)} of {len(tasks)} cases, {mebibytes:.1f} MiB")
    return len(artifacts) == len(tasks)


def fitting_bundle() -> Path:
    """Of those that run here, one for the GPU's own driver and the newest architecture."""
    fitting, reasons = [], []
    for path in sorted(FOLDER.glob("gpu-suite-*.swb")):
        target = read_artifact(path, 0).manifest.target
        try:
            device_name(target, None)
        except sw.StridewiseError as error:
            reasons.append(f"\n{path.name}: {error}")
        else:
            fitting.append((target.backend != "vulkan", len(target.name), target.name, path))
    if not fitting:
        raise SystemExit(
            f"no bundle in {FOLDER} runs here: use the build command{''.join(reasons)}"
        )
    return max(fitting)[-1]


def run(arguments: argparse.Namespace) -> bool:
    started, bundle = time.monotonic(), arguments.bundle or fitting_bundle()
    numbers = list(range(len(read_index(bundle))))
    # If the time runs out, the cases that ran are still a fair sample.
    random.Random(0).shuffle(numbers)
    first = read_artifact(bundle, 0).manifest
    device = device_name(first.target, None)
    print(f"{device} ({first.target.name}), torch {torch.__version__}\n")
    print("| Case | Error | Call us | Kernels us | Call x cuDNN | Kernels x cuDNN | x stock |")
    print("| --- " * 7 + "|")
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        environment = describe_environment(
            device_for(first.target, None), device, first.target.name, first.flags, EFFORT
        )
        output = arguments.output
        writer = output and stack.enter_context(ProfileWriter.create(output, environment))
        for number in numbers:
            if time.monotonic() - started > arguments.budget:
                break
            kernel = sw.Kernel(read_artifact(bundle, number))
            signature = signature_from_json(kernel.artifact.manifest.signature)
            outcomes.append(outcome := run_case(kernel, signature, arguments.stock))
            print_row(outcome)
            if writer:
                writer.add(outcome.case, None)
    print_summary(outcomes)
    good = sum(outcome.case.status == "ok" for outcome in outcomes)
    print(
        f"\n{good} verified, {len(outcomes) - good} wrong or failed, "
        f"{len(numbers) - len(outcomes)} not reached, in {time.monotonic() - started:.0f} s"
    )
    return good == len(numbers)


def run_case(kernel: sw.Kernel, signature: sw.ConvSignature, stock: Path | None) -> Outcome:
    manifest = kernel.artifact.manifest
    try:
        session = kernel.session
        torch.manual_seed(0)
        inputs = [empty(spec, session.torch_device).normal_() for spec in signature.arguments]
        has_cudnn = isinstance(session, TorchGpuSession)
        with kernel.clock.fair_to_torch():
            peers = {EAGER: kernel.clock.peer_call(signature.baseline, inputs)} if has_cudnn else {}
        peers |= stock_peer(stock, manifest, signature, inputs) if stock else {}
        case = profiling.measure(kernel, signature, inputs, EFFORT, peers)
        if not has_cudnn or case.status != "ok":
            return Outcome(signature, case)
        with fair_torch(manifest.options):
            return Outcome(signature, case, device_microseconds(peers[EAGER], TRACED_CALLS))
    except (sw.StridewiseError, RuntimeError) as error:
        case = profiling.describe_case(manifest.name, manifest.signature)
        return Outcome(signature, replace(case, status="failed", reason=str(error)))


def stock_peer(
    bundle: Path, ours: Manifest, signature: sw.ConvSignature, inputs: list[torch.Tensor]
) -> dict[str, Call]:
    """Nothing, if stock IREE did not compile the case or gets it wrong."""
    for number, entry in enumerate(read_index(bundle)):
        if entry.signature == ours.signature:
            kernel = sw.Kernel(read_artifact(bundle, number))
            try:
                if not profiling.check(kernel, signature, inputs).fault:
                    return {STOCK: profiling.timed_call(kernel, inputs)}
            except sw.StridewiseError:
                break
    return {}


def print_row(outcome: Outcome) -> None:
    case = outcome.case
    if case.status != "ok":
        print(f"| {case.name} | {case.status}: {case.reason} |", flush=True)
        return
    times = (case.median_us, case.kernels_us)
    speeds = (case.speed_against(EAGER), outcome.kernel_speed, case.speed_against(STOCK))
    cells = [case.name + " TF32" * case.tf32, f"{case.error:.0e}"]
    cells += [f"{value:.1f}" if value else "-" for value in times]
    cells += [f"{value:.2f}" if value else "-" for value in speeds]
    print("| " + " | ".join(cells) + " |", flush=True)


def print_summary(outcomes: list[Outcome]) -> None:
    measures = {
        "cuDNN, whole call": lambda outcome: outcome.case.speed_against(EAGER),
        "cuDNN, kernels only": lambda outcome: outcome.kernel_speed,
        "stock IREE": lambda outcome: outcome.case.speed_against(STOCK),
    }
    for name in sorted({outcome.type for outcome in outcomes}):
        for against, speed in measures.items():
            if speeds := {o.signature: speed(o) for o in outcomes if o.type == name and speed(o)}:
                print_means(speeds, f"{against}, {name}")


if __name__ == "__main__":
    main()
