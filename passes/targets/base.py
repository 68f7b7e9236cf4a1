"""The `Backend` interface, which holds all that the compiler knows about one kind of target."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Options
from stridewise.core.sizes import LARGEST_SIZE, as_typical, with_sizes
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
    """A compiled kernel's assembly and resource usage. A resource that is not listed is unknown."""

    assembly: str | None
    resources: dict[str, int]


class Backend(ABC, Generic[T]):
    """The compiler's interface to one target, under one set of options."""

    # The prefix of this backend's target names, and how an error message spells those names.
    name: ClassVar[str]
    spelling: ClassVar[str]
    # A problem goes to the first generator that serves it.
    generators: ClassVar[list[type[Generator[Any, Any]]]]
    # A binding's offset must be a multiple of this many bytes.
    alignment: ClassVar[int] = 64
    # Whether a call copies the caller's tensors to buffers of its own, so that any address will do.
    stages_arguments: ClassVar[bool] = False
    # The most tensors that IREE's runtime binds to one kernel.
    most_bindings: ClassVar[int] = 32
    # The kinds of file that iree-compile must dump for `read_code`.
    dumped: ClassVar[tuple[str, ...]] = ("intermediates", "binaries")
    # Whether neighbouring threads must touch neighbouring memory, which a pointwise kernel between
    # two layouts does not.
    coalesces: ClassVar[bool] = False
    # Whether a call with static shapes is recorded at load, and then only given its buffers.
    records_once: ClassVar[bool] = False
    # The most elements in a tensor with a dynamic shape, since kernels may index it in 32 bits.
    most_dynamic_elements: ClassVar[int] = LARGEST_SIZE
    # IREE's own SPIR-V kernels need a repair: see `compiler/stock/loop_order.py`.
    is_spirv: ClassVar[bool] = False

    def __init__(self, target: T, options: Options) -> None:
        self.target, self.options = target, options

    @staticmethod
    @abstractmethod
    def resolve(architecture: str | None, /) -> T:
        """Return the target for `architecture`, which is what follows the colon in its name."""

    def flags(self) -> list[str]:
        """Return the flags to pass to iree-compile."""
        return list(_COMMON_FLAGS)

    @property
    def argument_alignment(self) -> int:
        """A kernel assumes that each tensor's address is a multiple of this many bytes."""
        return self.alignment

    def tools(self) -> object:
        """Identify any other tools that the binaries depend on, for the cache key."""
        return None

    def absent_types(self) -> set[str]:
        """Return the dtypes that this target's kernels cannot load or store."""
        return set()

    def check(self, spec: TensorSpec) -> None:
        """Raise if the target cannot take `spec` as an argument or a result."""
        self.check_size(spec)

    def check_size(self, spec: TensorSpec, subject: str | None = None) -> None:
        """Raise if a kernel cannot bind so large a tensor. `subject` names it in the error."""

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
        """Amend the translated kernels, and return the manifest's `symbols` and `scratch_bytes`."""
        return (), 0

    def binary_amendment(self) -> Callable[[str], str] | None:
        """Return what rewrites the text of a module once its kernels are serialized, if needed."""
        return None

    @abstractmethod
    def read_code(self, dumps: Path, exports: Sequence[Export]) -> dict[str, Code]:
        """Return each kernel's code by `plain_symbol`, from the files that iree-compile dumped."""

    def code_in(self, binary: bytes) -> dict[str, slice]:
        """Return where each kernel's source lies, by `plain_symbol`, if we launch it ourselves."""
        return {}

    @abstractmethod
    def probes(self) -> list[Launch]:
        """Return the microbenchmark kernels that measure the device's roofline ceilings.

        Each dispatch's `flops` and `bytes` are those of one iteration of its loop.
        """

    def serving(self, problem: object) -> Iterator[Generator[Any, T]]:
        """Yield the generators that can lower `problem`, in order of preference."""
        made = (kind(self.target, self.options) for kind in self.generators)
        return (generator for generator in made if generator.serves(problem))

    def generator_for(self, problem: object) -> Generator[Any, T]:
        """Return the first generator that can lower `problem`, or raise `UnsupportedError`."""
        for generator in self.serving(as_typical(problem)):
            if generator.serves_any_size(problem):
                return generator
        raise UnsupportedError(f"{self.target.name} has no kernel for a {type(problem).__name__}")


def without_debug_lines(assembly: str) -> str:
    """Strip debug directives and temporary labels from an assembly listing."""
    return _DEBUG_LINE.sub("", assembly)
