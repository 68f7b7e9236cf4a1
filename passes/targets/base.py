"""All that the compiler knows of one kind of target."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Options
from stridewise.core.sizes import LARGEST_SIZE, with_sizes
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import Target
from stridewise.errors import CompileError, UnsupportedError
from stridewise.passes.ir.executables import Export
from stridewise.passes.ir.launch import Launch
from stridewise.passes.kernels.generator import Generator

T = TypeVar("T", bound=Target)

_COMMON_FLAGS = (
    "--iree-input-type=torch",
    # Otherwise 64-bit types are narrowed, and the call then fails on its own arguments.
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # Frozen weights are packed at load: evaluating at compile time rejects our kernels.
    "--iree-opt-const-eval=false",
    # A frozen bf16 tensor that is inlined into a kernel fails to compile for the CPU.
    "--iree-flow-inline-constants-max-byte-length=0",
    # Otherwise tensors in one buffer share a binding, at offsets that our SPIR-V cannot take.
    "--iree-scheduling-optimize-bindings=false",
    # Packing that grows the data would silently stay inside the call.
    "--iree-opt-const-expr-max-size-increase-threshold=1073741824",
)
_DEBUG_LINE = re.compile(r"^\s*(\.loc\b|\.cfi_|\.file|\.Ltmp\d+:).*\n", re.MULTILINE)


class Code(NamedTuple):
    """A finished kernel. What `resources` lacks is unknown."""

    assembly: str | None
    resources: dict[str, int]


class Backend(ABC, Generic[T]):
    """For one target and one set of options."""

    # What its targets' names begin with, and how an error message shows them.
    name: ClassVar[str]
    spelling: ClassVar[str]
    # A problem goes to the first that serves it.
    generators: ClassVar[list[type[Generator[Any, Any]]]]
    # The bytes that a binding's offset has to be a multiple of.
    alignment: ClassVar[int] = 64
    # The tensors that IREE's runtime binds to one kernel.
    most_bindings: ClassVar[int] = 32
    # The kinds of file that `read_code` has iree-compile dump.
    dumped: ClassVar[tuple[str, ...]] = ("intermediates", "binaries")
    # Whether neighbouring threads must touch neighbouring memory, which a pointwise kernel between
    # two layouts does not.
    coalesces: ClassVar[bool] = False
    # Whether a call of fixed sizes is recorded at load, and then only given its buffers.
    records_once: ClassVar[bool] = False
    # Of a tensor whose size changes: kernels may index it in 32 bits.
    most_dynamic_elements: ClassVar[int] = LARGEST_SIZE
    # IREE's own SPIR-V kernels need a repair: see `compiler/stock/loop_order.py`.
    is_spirv: ClassVar[bool] = False

    def __init__(self, target: T, options: Options) -> None:
        self.target, self.options = target, options

    @staticmethod
    @abstractmethod
    def resolve(architecture: str | None, /) -> T:
        """The target that a name stands for, from what follows its colon."""

    def flags(self) -> list[str]:
        """For iree-compile."""
        return list(_COMMON_FLAGS)

    def tools(self) -> object:
        """What else its results depend on, for the key of the cache."""
        return None

    def absent_types(self) -> set[str]:
        """Return the dtypes that its kernels cannot load or store."""
        return set()

    def check(self, spec: TensorSpec) -> None:
        """Raises for an argument or a result that the target cannot take."""
        self.check_size(spec)

    def check_size(self, spec: TensorSpec, subject: str | None = None) -> None:
        """The same for any tensor that a kernel binds."""

    def check_dispatch(self, dispatch: Dispatch) -> None:
        """Raise if the target cannot bind all of a launch's tensors."""
        if len(dispatch.operands) > self.most_bindings:
            raise CompileError(
                f"the kernel for {dispatch.origin} takes {len(dispatch.operands)} tensors, and at "
                f"most {self.most_bindings} can be bound"
            )
        for spec in dispatch.operands:
            self.check_size(with_sizes(spec), dispatch.source and f"a tensor of {dispatch.origin}")

    def finish(self, module: ir.Module) -> tuple[tuple[str, ...], int]:
        """Amends the translated kernels. Returns a manifest's `symbols` and `scratch_bytes`."""
        return (), 0

    @abstractmethod
    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        """By `plain_symbol`, from the files that iree-compile left in `dumps`."""

    def code_in(self, binary: bytes) -> dict[str, slice]:
        """Return where each kernel's source lies, by `plain_symbol`, if we launch it ourselves."""
        return {}

    @abstractmethod
    def probes(self) -> list[Launch]:
        """A dispatch's `flops` and `bytes` are those of one turn of its loop."""

    def serving(self, problem: object) -> Iterator[Generator[Any, T]]:
        made = (kind(self.target, self.options) for kind in self.generators)
        return (generator for generator in made if generator.serves(problem))

    def generator_for(self, problem: object) -> Generator[Any, T]:
        for generator in self.serving(problem):
            return generator
        raise UnsupportedError(f"{self.target.name} has no kernel for a {type(problem).__name__}")


def without_debug_lines(assembly: str) -> str:
    return _DEBUG_LINE.sub("", assembly)
