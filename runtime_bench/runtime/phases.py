"""Runs calls whose sizes depend on the data, or may be 0. Needs no torch."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from stridewise.core.artifact import Manifest
from stridewise.core.spec import TensorSpec, bindable
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.sizing import Sizer

# An arena that grows loses its contents, and the call starts over. So it grows with a margin.
_GROWTH = 1.5
Allocate = Callable[[TensorSpec], Any]


class PhasedCalls:
    """Runs a program phase by phase, and passes each count that it reads on as a size."""

    def __init__(self, manifest: Manifest) -> None:
        assert manifest.dynamic
        self._manifest, self._interface = manifest, manifest.dynamic.interface
        self._sizer, self._arena_bytes = Sizer(manifest, lambda *all: all), manifest.arena_bytes

    @classmethod
    def needed_for(cls, manifest: Manifest) -> Self | None:
        """Return None if one plain run serves every call of the program."""
        symbols = manifest.dynamic.interface.symbols if manifest.dynamic else ()
        return cls(manifest) if any(not symbol.low for symbol in symbols) else None

    def run(
        self, session: Session, sizes: tuple[int, ...], inputs: Sequence[Any], allocate: Allocate
    ) -> tuple[tuple[int, ...], Sequence[TensorSpec], list[Any]]:
        """Return the sizes with the counts among them, and the outputs with their specs.

        `sizes` are those that follow from the shapes of `inputs`.
        """
        interface, counts = self._interface, len(self._interface.counts)
        fitted, _, needed = self._sizer.at(sizes)
        inputs = [
            allocate(bindable(spec)) if general.elements and not spec.elements else tensor
            for general, spec, tensor in zip(interface.inputs, fitted.inputs, inputs)
        ]
        others = self._manifest.written[len(interface.outputs) :]
        with session.lock:
            session.require_open()
            for phase in range(counts + 1):
                fitted, _, needed = self._sizer.at(sizes)
                if needed > self._arena_bytes:
                    self._arena_bytes = int(needed * _GROWTH) if counts else needed
                    sizes = (*sizes[:-2], 0, phase) if counts else sizes
                pairs = zip(interface.outputs, fitted.outputs)
                written = [allocate(bindable(s) if general.elements else s) for general, s in pairs]
                written += map(allocate, others)
                session.resize(sizes, self._arena_bytes)
                session.run(inputs, written)
                if phase < counts:
                    found = list(sizes[:-2])
                    found[phase - counts] = written[len(interface.outputs) + phase].item()
                    sizes = (*found, phase + 1, phase + 1)
            if self._manifest.checks:
                session.raise_if_failed(written[-1])
        outputs = [t if s.elements else allocate(s) for s, t in zip(fitted.outputs, written)]
        return (*sizes[:-2], 0, counts) if counts else sizes, fitted.outputs, outputs
