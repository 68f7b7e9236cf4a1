"""The padding that ONNX's convolutions and pools share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stridewise.passes.frontend.onnx.table import choice

Ints = Sequence[Any]


class Geometry(NamedTuple):
    """A window's size, stride, dilation and padding along each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @classmethod
    def of(
        cls,
        sizes: Ints,
        kernel: Ints,
        strides: Ints | None,
        dilations: Ints | None,
        pads: Ints | None,
        auto_pad: str,
    ) -> "Geometry":
        """Fill in the defaults of a node's attributes, for an input of these spatial sizes."""
        rank = len(kernel)
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        own = cls(
            list(kernel), strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
        )
        if not choice(
            "auto_pad", auto_pad, {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 1}
        ):
            return own
        axes = zip(sizes, own.strides, own.spans)
        totals = [torch.sym_max(span - 1 - (size - 1) % stride, 0) for size, stride, span in axes]
        return own.sharing(totals, auto_pad == "SAME_UPPER")

    @property
    def spans(self) -> list[int]:
        """How far the window reaches along each axis."""
        return [(taps - 1) * apart + 1 for taps, apart in zip(self.kernel, self.dilations)]

    @property
    def is_symmetric(self) -> bool:
        """Whether each axis has one static padding on both sides, as torch's layers take it."""
        pairs = zip(self.before, self.after)
        return all(
            isinstance(low, int) and isinstance(high, int) and low == high >= 0
            for low, high in pairs
        )

    def sharing(self, totals: Ints, rest_after: bool) -> "Geometry":
        """Return it with each axis's total padding split in halves, and any rest on one side."""
        halves, rests = [each // 2 for each in totals], [each - each // 2 for each in totals]
        return self._replace(
            before=halves if rest_after else rests, after=rests if rest_after else halves
        )
