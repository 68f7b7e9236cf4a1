"""A program once our passes have run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.core.artifact import Listing, Manifest, Stage
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.listings import abridged
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir.modules import checks_in
from stridewise.passes.transforms.base import Compilation


class Lowered(NamedTuple):
    """A program, its module after our passes, the IR after each, and the source to store."""

    program: Program
    module: ir.Module
    stages: list[Stage]
    source: bytes

    def manifest(
        self, compilation: Compilation, listings: Mapping[str, Listing], **found: Any
    ) -> Manifest:
        """Return the program's manifest. `found` has the fields that only code generation gives."""
        stages, listings = abridged(self.stages, listings)
        return Manifest(
            name=self.program.name,
            target=compilation.target,
            options=compilation.options,
            iree_version=iree_version(),
            flags=tuple(compilation.backend.flags()),
            interface=self.program.interface,
            stages=tuple(stages),
            listings=listings,
            signature=self.program.signature,
            tunings=compilation.tunings,
            checks=checks_in(self.module.operation),
            **found,
        )
