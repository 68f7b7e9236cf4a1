"""A compiled program and all that is known about it. Needs neither torch nor IREE."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from stridewise.core.dtypes import DTYPES, I32
from stridewise.core.plan import ArenaBlock, LaunchPlan, block_starts
from stridewise.core.sizes import Symbol, ends, example, with_sizes
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import Target
from stridewise.core.weights import Weights
from stridewise.errors import InvalidValueError

ENTRY_POINT = "main"
Kind = Literal["copy", "compute"]

# Bytes, or a function that reads them from a bundle once they are needed.
Blob = bytes | Callable[[], bytes]

# A CPU binary holds these bytes where the runtime must put the address of its thread pool.
POOL_MARKER = b"stridewise.team1"

# The keys of a GPU dispatch's resources. Registers and spills are for one thread.
REGISTERS = "registers"
SPILL_BYTES = "spill_bytes"
SHARED_MEMORY_BYTES = "shared_memory_bytes"
WORKGROUP_SIZE = "workgroup_size"
MATRIX_INSTRUCTIONS = "matrix_instructions"
# Present where ptxas added waits for wgmma.
SERIALIZED_WGMMA = "serialized_wgmma"


def plain_symbol(name: str) -> str:
    """Return a kernel's name as PTX and Metal spell it."""
    return re.sub(r"\W", "_", name)


def stage_entry(number: int) -> str:
    """Return the name of the entry point that runs one stage of a call."""
    return f"stage{number}"


def kernel_number(name: str) -> int:
    """Return the number under which a CPU kernel reports its time.

    It is at least 2**32, because an earlier release numbered kernels from 0.
    """
    return 2**32 + zlib.crc32(name.encode())


@dataclass(frozen=True)
class Guard:
    """A condition on a call's dynamic sizes: the expression `margin` must not be negative."""

    margin: int
    message: str

    @property
    def always_holds(self) -> bool:
        """Whether the symbols' ranges alone prove it, so that no call has to check it."""
        return ends(self.margin)[0] >= 0


def guards_to_fit(
    sizes: Iterable[int], bits: int, message: str, widens: bool = True
) -> list[Guard]:
    """Return the guards that keep each size within a signed integer of so many bits.

    With `widens`, code takes a wider type where the example needs one, so such a size is left out.
    """
    most = 2 ** (bits - 1)
    small = (n for n in dict.fromkeys(sizes) if abs(example(n)) < most or not widens)
    guards = (Guard(margin, message) for n in small for margin in (most - 1 - n, most + n))
    return [guard for guard in guards if not guard.always_holds]


@dataclass(frozen=True)
class Count:
    """A size that depends on the data. The program writes it to a tensor named after its symbol."""

    spec: TensorSpec
    # Its value for the example's data.
    example: int


def phase_symbols(counts: int) -> tuple[Symbol, ...]:
    """Return the symbols for the first and the last phase to run. Their examples run them all."""
    ends = (("first_phase", 0), ("last_phase", counts)) if counts else ()
    return tuple(Symbol(name, phase, 0, counts) for name, phase in ends)


@dataclass(frozen=True)
class Interface:
    """The tensors of a call, flattened, and how they nest (see `passes/frontend/trees.py`).

    A tree of None means positional tensors in, and one tensor or a tuple of them out.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    input_tree: str | None = None
    output_tree: str | None = None
    # The symbols of the dynamic sizes, in the order in which the binary takes them.
    symbols: tuple[Symbol, ...] = ()
    guards: tuple[Guard, ...] = field(default=(), metadata={"key": "needs"})
    # The positions of the inputs that a call updates in place.
    updated: tuple[int, ...] = ()
    # The tensors that a kernel keeps between calls. Each name is a key in the weights' archive,
    # which holds the initial value.
    state: tuple[TensorSpec, ...] = ()
    # One for each phase but the last. `symbols` ends with theirs, and then the `phase_symbols`.
    counts: tuple[Count, ...] = ()
    # Whether the caller gives its inputs up, as autograd does for a backward pass.
    donated: bool = False

    def __post_init__(self) -> None:
        """Validate the specs, since an interface that comes from a file may hold anything."""
        if not set(self.updated) <= set(range(len(self.inputs))):
            raise InvalidValueError("an input that is updated does not exist")
        for spec in (*self.inputs, *self.outputs, *self.state):
            ordered = sorted(spec.order) == list(range(len(spec.shape)))
            negative = any(example(size) < 0 for size in spec.shape)
            if spec.dtype not in DTYPES or not ordered or negative:
                raise InvalidValueError(f"{spec.name!r} has an impossible type, shape or order")

    @property
    def updates(self) -> tuple[int, ...]:
        """The positions of what a call changes, among the inputs followed by the state."""
        return *self.updated, *range(len(self.inputs), len(self.inputs) + len(self.state))

    @property
    def functional(self) -> "Interface":
        """The interface of the program's IR, which takes the state and returns all new values."""
        inputs = *self.inputs, *self.state
        outputs = *self.results, *map(inputs.__getitem__, self.updates)
        return replace(self, inputs=inputs, outputs=outputs, updated=(), state=(), counts=())

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The outputs, followed by the tensors of the counts."""
        return *self.outputs, *(count.spec for count in self.counts)

    @property
    def counted(self) -> tuple[Symbol, ...]:
        """The symbols of the counts, in the order of the phases."""
        return self.symbols[-2 - len(self.counts) : -2]

    @property
    def example_sizes(self) -> list[int]:
        """Each symbol's value in a call on the example."""
        counted = {count.spec.name: count.example for count in self.counts}
        return [counted.get(symbol.name, symbol.example) for symbol in self.symbols]


@dataclass(frozen=True)
class Dispatch:
    """A description of one launch. `kind` is "copy" if it only moves, pads, fills or packs data."""

    name: str
    kind: Kind
    source: str | None = None
    module: str | None = None
    schedule: str | None = None
    tuned: bool = False
    flops: int | None = None
    bytes: int | None = None
    operands: tuple[TensorSpec, ...] = ()
    resources: Mapping[str, int] = field(default_factory=dict)
    # The least work that its algorithm must do, where that is under `flops` and `bytes`.
    least_flops: int | None = None
    least_bytes: int | None = None
    # How many of its operands it writes. In a kernel of ours they come last.
    written: int = 1
    # Workgroups along each axis, unless IREE chose them.
    grid: tuple[int, ...] = ()
    # For a convolution or a matmul, its signature as JSON, without any epilogue.
    layer: str | None = None
    # Whether its `flops` are products of bytes, which have a roof of their own.
    is_integer: bool = False

    @classmethod
    def over(cls, name: str, kind: Kind, operands: Iterable[TensorSpec], **facts: Any) -> Self:
        """Return a dispatch whose `bytes` count each operand as read or written once."""
        specs = tuple(operands)
        return cls(name, kind, operands=specs, bytes=sum(spec.nbytes for spec in specs), **facts)

    @property
    def origin(self) -> str:
        """The module and source line that it came from, or else its name, for messages."""
        return " at ".join(filter(None, (self.module, self.source))) or self.name

    @property
    def tuning(self) -> str | None:
        """The word "tuned" or "untuned", or None if there is no schedule to tune."""
        return "tuned" if self.tuned else self.schedule and "untuned"


@dataclass(frozen=True)
class Glossary:
    """The class of each `module` that dispatches name, and the text of each `source` line."""

    classes: Mapping[str, str] = field(default_factory=dict)
    lines: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, other: "Glossary") -> "Glossary":
        return Glossary({**self.classes, **other.classes}, {**self.lines, **other.lines})


@dataclass(frozen=True)
class Stage:
    """The IR after a pass, with large constants left out."""

    name: str
    ir: str


@dataclass(frozen=True)
class Listing:
    """A kernel's IR as it entered IREE's code generator, and the assembly that came out."""

    ir: str | None = None
    assembly: str | None = None


@dataclass(frozen=True)
class Options:
    """Choices that change the binary. `stock` leaves everything to IREE, for comparison.

    `baseline` takes the plain variant of a reorder, for the same purpose. The TF32 switches let f32
    convolutions and matmuls round their operands to TF32, on targets that have it.
    """

    winograd: bool = True
    stock: bool = False
    baseline: bool = False
    tf32_convs: bool = False
    tf32_matmuls: bool = False
    # Passes or their names, in place of the default ones, and the files that define them. An
    # artifact keeps neither: its source is the IR that they left.
    passes: tuple[Any, ...] | None = None
    plugins: tuple[str, ...] = ()
    # For a module that IREE's own tools run, with its weights inside.
    plain: bool = False

    def without_passes(self) -> Self:
        """Return the options as an artifact stores them, with no custom passes or plugins."""
        return replace(self, passes=None, plugins=())


@dataclass(frozen=True)
class Check:
    """A run-time check of a call's data, and the message to give if it fails."""

    kind: Literal["index", "divisor"]
    message: str


@dataclass(frozen=True)
class DynamicParts:
    """The parts of a manifest that hold dynamic sizes. The last block marks the arena's end."""

    interface: Interface
    dispatches: tuple[Dispatch, ...]
    blocks: tuple[ArenaBlock, ...]

    def named(self, sizes: Iterable[int]) -> dict[str, int]:
        """Return the symbols' values by name, given them in the interface's order."""
        return dict(zip(map(str, self.interface.symbols), sizes, strict=True))

    def arena_bytes(self, sizes: Iterable[int]) -> int:
        """Return the size of the arena at these values of the symbols."""
        return int(block_starts(with_sizes(self.blocks, self.named(sizes)))[-1])


@dataclass(frozen=True)
class Manifest:
    """Everything about a compiled program but its large blobs, at one set of sizes."""

    name: str
    target: Target
    options: Options
    iree_version: str
    flags: tuple[str, ...]
    interface: Interface
    dispatches: tuple[Dispatch, ...]
    arena_bytes: int
    # Private working memory for each CPU thread, apart from the arena.
    scratch_bytes: int
    # The names of the CPU kernels, which report their times by `kernel_number`.
    symbols: tuple[str, ...]
    stages: tuple[Stage, ...]
    listings: Mapping[str, Listing]
    signature: Mapping[str, Any] | None = None
    # What the tensors in the arena would take if none shared space.
    intermediate_bytes: int | None = None
    # With dynamic shapes, the value of each symbol at the sizes that this manifest describes.
    sizes: tuple[int, ...] = ()
    # The tuned schedule that the compile found, or None, by problem digest and schedule version.
    tunings: Mapping[str, str | None] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    dynamic: DynamicParts | None = field(default=None, metadata={"key": "varying"})
    # The weights that only loading reads.
    packed_weights: tuple[str, ...] = ()
    glossary: Glossary = field(default_factory=Glossary)
    # A plan keeps dynamic sizes as expressions. With no plan, only IREE's runtime runs the binary.
    plan: LaunchPlan | None = None
    # Why a binary from an earlier release would give wrong results, if it would.
    fault: str | None = None
    # A tensor whose address is no multiple of this many bytes has to be copied.
    alignment: int = 64

    def at(self, sizes: Iterable[int]) -> Self:
        """Return the manifest at other values of the symbols."""
        assert self.dynamic
        values = self.dynamic.named(sizes)
        parts = self.dynamic.interface, self.dynamic.dispatches
        interface, dispatches = with_sizes(parts, values)
        return replace(
            self,
            interface=replace(interface, symbols=(), guards=()),
            dispatches=dispatches,
            arena_bytes=self.dynamic.arena_bytes(values.values()),
            intermediate_bytes=sum(b.nbytes for b in with_sizes(self.dynamic.blocks, values)),
            sizes=tuple(values.values()),
        )

    def specialized_at(self, sizes: Iterable[int]) -> Self:
        """Return the manifest of a program that is only ever called with these sizes."""
        assert self.dynamic
        manifest = self.at(sizes)
        plan = with_sizes(self.plan, self.dynamic.named(manifest.sizes))
        return replace(manifest, dynamic=None, plan=plan)

    @property
    def dynamic_dims(self) -> tuple[Symbol, ...]:
        """The symbols, each with its value in this manifest as its example."""
        symbols = self.dynamic.interface.symbols if self.dynamic else ()
        pairs, phases = zip(symbols, self.sizes), phase_symbols(len(self.interface.counts))
        return tuple(replace(s, example=size) for s, size in pairs if s not in phases)

    @property
    def written(self) -> tuple[TensorSpec, ...]:
        """The tensors that a call writes: its results, and a status word if it has checks.

        That word holds the number of a check that failed, counted from 1.
        """
        failed = TensorSpec("failed check", (1,), I32, (0,))
        return (*self.interface.results, *[failed] * bool(self.checks))


@dataclass(frozen=True)
class Artifact:
    """A compiled program: its manifest, its binary, its source and its weights.

    `binary` is an IREE module, and `source` the torch-level bytecode that it was built from. A
    model that was saved has a `reference`: see `passes/frontend/references.py`.
    """

    manifest: Manifest
    binary: bytes = field(repr=False)
    source: Blob = field(repr=False)
    reference: Blob | None = field(default=None, repr=False)
    weights: Weights | None = field(default=None, repr=False)

    @property
    def is_stripped(self) -> bool:
        """Whether its source was removed, so that it cannot be rebuilt."""
        return self.source == b""

    def stripped(self) -> Self:
        """Return a copy with only what a call needs: no source, listings or reference."""
        manifest = replace(self.manifest, stages=(), listings={}, glossary=Glossary())
        return replace(self, manifest=manifest, source=b"", reference=None)
