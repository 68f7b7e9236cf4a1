"""Filters, samples and modifies the cases of a workload, for a sweep."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.workloads.workload import Case

T = TypeVar("T")

_OPERANDS = ("input_layout", "weight_layout", "output_layout")
# These letters replace the HW of a 2-D layout, by the rank of the input.
_SPATIAL = {3: "W", 4: "HW", 5: "DHW"}


@dataclass(frozen=True)
class Selection:
    """The command-line options that choose and modify cases.

    Layouts are applied after sampling, so that a sample holds each chosen case in every layout.
    """

    pattern: str | None = None
    batch: int | None = None
    dtype: str | None = None
    sample: int | None = None
    seed: int = 0
    layouts: Sequence[str] = ()
    # Whether benchdnn's descriptors are deconvolutions, where their file does not say.
    deconv: bool | None = None
    # The one module of a model to take.
    module: str | None = None
    # For an ONNX model: the shape of each example, by its name, and whether open axes are fixed.
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_static: bool = False

    def made_static(self, is_needed: bool) -> "Selection":
        """Return the selection with open axes fixed, if needed: IREE's own pipeline takes none."""
        return replace(self, is_static=self.is_static or is_needed)

    def among(self, items: Sequence[T], naming: Callable[[T], tuple[str, str | None]]) -> list[T]:
        """Filter and sample items that are already built, and so cannot be modified.

        `naming` returns an item's name and label.
        """
        if self.batch or self.dtype or self.layouts or self.module:
            raise InvalidValueError(
                "--batch, --dtype, --layouts and --module cannot change a bundle or a .mlir"
            )
        return self.matching(items, naming)

    def matching(
        self, items: Sequence[T], naming: Callable[[T], tuple[str, str | None]]
    ) -> list[T]:
        """Filter and sample items, ignoring the options that modify cases."""
        return self._sampled([each for each in items if self.matches(*naming(each))])

    def apply(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases after resizing, filtering, sampling and changing layouts, in order."""
        if self.module:
            raise InvalidValueError("--module takes a part of a model, and this is a list of cases")
        changes = self.batch or self.dtype
        if self.dtype in ("int8", "i8"):
            cases = [each for each in cases if _takes_int8(each.signature)]
        resized = [_as(c, self._resized(c.signature)) if changes else c for c in cases]
        # A name may come from the workload, or from the table of a run with these options.
        chosen = _merged(
            new
            for old, new in zip(cases, resized)
            if not self.pattern or any(self.matches(c.signature.name, c.label) for c in (old, new))
        )
        chosen = self._sampled(chosen)
        if self.layouts:
            chosen = _merged(
                _as(case, each)
                for case in chosen
                for each in dict.fromkeys(_in_layout(case.signature, n) for n in self.layouts)
            )
        return chosen

    def matches(self, name: str, label: str | None = None) -> bool:
        """Return whether the `--filter` pattern occurs in `label: name`, or in a name alone."""
        try:
            return bool(re.search(self.pattern or "", f"{label}: {name}" if label else name))
        except re.error as error:
            raise InvalidValueError(f"--filter is not a regular expression: {error}") from None

    def _sampled(self, chosen: Sequence[T]) -> list[T]:
        if not chosen:
            raise InvalidValueError(
                "--filter matches no case; `stridewise cases` lists their names"
            )
        count = min(self.sample or len(chosen), len(chosen))
        positions = random.Random(self.seed).sample(range(len(chosen)), count)
        return [chosen[at] for at in sorted(positions)]

    def _resized(self, signature: Any) -> Signature:
        changes: dict[str, Any] = {"dtype": self.dtype} if self.dtype else {}
        if self.batch and isinstance(signature, ConvSignature):
            changes["input_shape"] = (self.batch, *signature.input_shape[1:])
        changed: Signature = replace(signature, **changes)
        return changed


def _takes_int8(signature: Signature) -> bool:
    is_product = isinstance(signature, ConvSignature | MatmulSignature)
    return is_product and getattr(signature, "direction", "forward") == "forward"


def _as(case: Case, signature: Signature) -> Case:
    """Return the case with this signature, keeping its recorded time only if that is unchanged."""
    recorded = case.recorded if signature == case.signature else None
    return replace(case, signature=signature, recorded=recorded)


def _in_layout(signature: Signature, name: str) -> Signature:
    """Return a convolution in the layout `name`, and any other signature as it is.

    `name` is one layout, or the input's, the weight's and the output's, separated by slashes.
    """
    if not isinstance(signature, ConvSignature):
        return signature
    layouts = name.upper().split("/")
    if len(layouts) not in (1, len(_OPERANDS)):
        raise InvalidValueError(f"--layouts takes NHWC or NHWC/OHWI/NCHW, got {name!r}")
    spatial = _SPATIAL[len(signature.input_shape)]
    fitted = [re.sub("D?HW", spatial, layout) for layout in layouts * len(_OPERANDS)]
    changes: dict[str, Any] = dict(zip(_OPERANDS, fitted))
    return replace(signature, **changes)


def _merged(cases: Iterator[Case]) -> list[Case]:
    merged: dict[Signature, Case] = {}
    for case in cases:
        if merged.setdefault(case.signature, case) is not case:
            merged[case.signature].add(case.count, case.recorded)
    return list(merged.values())
