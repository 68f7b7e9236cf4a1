"""Runs random signatures and small models for AArch64 under qemu, and compares with float64.

python scripts/aarch64.py --runner PATH [--count 200] [--seed 0] [--cpu neoverse-v2] [--no-models]

It needs Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross. The runner is
iree/_runtime_libs/iree-run-module in the AArch64 wheel of the installed iree-base-runtime:

pip download --platform manylinux_2_28_aarch64 --only-binary=:all: --no-deps iree-base-runtime==...
"""

import argparse
import copy
import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.integers import draw_integers
from support.several import Several

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.frontend.program import Program
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import bytes_of, empty
from stridewise.passes.targets.cpu.targets import cpu_target
from stridewise.runtime_bench.check import models
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify

# The nearest of qemu's processors. Those with a name trap on an instruction that they lack.
_EMULATED = {
    "neoverse-v2": "max,sve-default-vector-length=16",
    "neoverse-n1": "neoverse-n1",
    "neoverse-v1": "max,sve-default-vector-length=32",
    "cortex-a78": "cortex-a76",
    "cortex-a72": "cortex-a72",
}
_MODELS = [
    (models.resnet, (8, (1, 1), 1, 32)),
    (models.transformer, (32, 1, 2, 19)),
    (models.unet, (8, 1, 1, 12)),
]
_ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32"}
_ELEMENTS |= {"int8": "i8", "uint8": "i8"}
_TOGETHER = 10
Tensors = Sequence[torch.Tensor]


@dataclass
class Emulator:
    """Compiles plain modules for one processor, and runs them under qemu."""

    cpu: str
    runner: Path
    libraries: Path
    # How many kernels multiplied in quads or in pairs, which shows that a run reached them.
    packed: Counter[str] = field(default_factory=Counter)

    def results(self, program: Program, trials: Sequence[Tensors]) -> Iterator[Tensors]:
        """Compile the program once, and yield its results for each list of arguments."""
        artifact = compile_program(program, cpu_target(self.cpu), Options(plain=True))
        for each in artifact.manifest.dispatches:
            kind = "integers" if each.is_integer else "bf16"
            words = {"quads", "paired"} & {*(each.schedule or "").split()}
            self.packed.update(f"{kind} {word}" for word in words)
        interface = artifact.manifest.interface
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name)).joinpath("module.vmfb").write_bytes(artifact.binary)
            for given in trials:
                command = ["qemu-aarch64", "-cpu", _EMULATED[self.cpu], "-L", str(self.libraries)]
                command += [str(self.runner), "--module=module.vmfb", "--device=local-task"]
                for n, (spec, tensor) in enumerate(zip(interface.inputs, given, strict=True)):
                    stored = tensor.permute(spec.order)
                    (folder / f"in{n}.bin").write_bytes(bytes_of(stored))
                    kind = "x".join([*map(str, stored.shape), _ELEMENTS[spec.dtype]])
                    command.append(f"--input={kind}=@in{n}.bin")
                command += [f"--output=@out{n}.bin" for n in range(len(interface.outputs))]
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
                results = [empty(spec) for spec in interface.outputs]
                for n, (spec, result) in enumerate(zip(interface.outputs, results)):
                    data = bytearray((folder / f"out{n}.bin").read_bytes())
                    stored = result.permute(spec.order)
                    stored.copy_(torch.frombuffer(data, dtype=result.dtype).view(stored.shape))
                yield results


def draw(seed: int) -> Signature:
    """Draw a GEMM of bytes, of bf16 or of other floats, an attention, or a layer norm."""
    random, kind = Random(seed), seed % 10
    if kind < 3:
        return draw_integers(seed)
    if kind < 8:
        return draw_signature(random, ["bfloat16"] if kind < 6 else ["float32", "float16"])
    dtype = random.choice(["float32", "float16", "bfloat16"])
    m, k, n = (random.choice(each) for each in ([1, 5, 37], [3, 32, 70], [1, 24, 35]))
    if kind == 8:
        order = random.choice([(0, 1), (1, 0)])
        return sw.MatmulSignature((m, k), (k, n), dtype=dtype, other_layout=order)
    if random.random() < 0.5:
        return sw.AttentionSignature((1, 2, m, k), is_causal=random.random() < 0.5, dtype=dtype)
    return sw.LayerNormSignature((m, k), k, dtype=dtype)


def at_extremes(tensor: torch.Tensor) -> torch.Tensor:
    """Return bytes as a mix of their least and largest values, where a wrong sign shows most."""
    if tensor.element_size() > 1:
        return tensor
    limits = torch.iinfo(tensor.dtype)
    return tensor.clone().copy_(torch.where(tensor % 2 == 0, limits.min, limits.max))


def signature_faults(emulator: Emulator, seeds: Sequence[int]) -> dict[int, str]:
    """Run the seeds' signatures as one program, and return why each wrong one is wrong."""
    signatures = [draw(seed) for seed in seeds]
    samples = [each.sample_args() for each in signatures]
    trials = samples, [[*map(at_extremes, args)] for args in samples]
    flat = [[*itertools.chain(*trial)] for trial in trials]
    faults = {}
    for trial, results in zip(trials, emulator.results(sw.export(Several(signatures)), flat)):
        rest = iter(results)
        for seed, each, args in zip(seeds, signatures, trial):
            own = [*itertools.islice(rest, len(each.results))]
            if fault := verify(own, each.reference(*args)).fault:
                faults[seed] = f"{each.name}: {fault}"
    return faults


def model_fault(emulator: Emulator, build: Any, sizes: Sequence[Any]) -> str | None:
    """Run one of the check's models, and return why it is wrong, if it is."""
    torch.manual_seed(0)
    model, x = build(*sizes)
    (results,) = emulator.results(sw.export(model.eval(), (x,)), [(x,)])
    return verify(results, [copy.deepcopy(model).double()(x.double())], MODEL_TOLERANCE).fault


def signs_fault(emulator: Emulator) -> str | None:
    """Multiply bytes of each pair of signs, frozen ones too, which no signature can express."""
    torch.manual_seed(0)
    unsigned = torch.randint(256, (21, 70), dtype=torch.uint8)
    weights = torch.randint(-128, 128, (70, 19), dtype=torch.int8)

    def products(*given: torch.Tensor) -> list[torch.Tensor]:
        others = *(each.T for each in given), weights
        return [x.int() @ other.int() for x in given for other in others]

    given = unsigned, unsigned.flip(0).view(torch.int8)
    trials = given, [*map(at_extremes, given)]
    found = zip(trials, emulator.results(sw.export(products, given), trials))
    return next(filter(None, (verify(own, products(*args)).fault for args, own in found)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runner", type=Path, required=True, help="an AArch64 iree-run-module")
    parser.add_argument("--libraries", type=Path, default=Path("/usr/aarch64-linux-gnu"))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first one")
    parser.add_argument("--cpu", action="append", choices=_EMULATED, help="by default, all in turn")
    parser.add_argument("--no-models", action="store_true")
    arguments = parser.parse_args()
    paths = arguments.runner.resolve(), arguments.libraries.resolve()
    emulators = [Emulator(cpu, *paths) for cpu in arguments.cpu or _EMULATED]
    turns, faulty = itertools.cycle(emulators), 0
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    for first, emulator in zip(range(0, len(seeds), _TOGETHER), turns):
        batch = seeds[first : first + _TOGETHER]
        for seed, fault in signature_faults(emulator, batch).items():
            print(f"seed {seed} on {emulator.cpu}: {fault}")
            faulty += 1
        print(f"{first + len(batch):,} checked, {faulty} faulty ({emulator.cpu})", flush=True)
    for (build, sizes), emulator in zip([] if arguments.no_models else _MODELS, turns):
        why = model_fault(emulator, build, sizes)
        print(f"{build.__name__} on {emulator.cpu}: {why or 'right'}", flush=True)
        faulty += bool(why)
    for emulator in emulators:
        why = signs_fault(emulator)
        print(f"bytes of each sign on {emulator.cpu}: {why or 'right'}")
        faulty += bool(why)
        print(f"{emulator.cpu}: kernels with {dict(emulator.packed) or 'no pairs'}")
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
