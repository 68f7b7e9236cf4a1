"""Each kernel's IR and assembly, from the files that iree-compile dumps."""

import re
from collections.abc import Sequence
from pathlib import Path

from stridewise.passes.compiler.team import WORKGROUP_SUFFIX

_EXPORT = re.compile(r'hal\.executable\.export public @"?([\w$.]+)')
_DEBUG_LINE = re.compile(r"^\s*(\.loc|\.cfi_|\.file|\.Ltmp\d+:).*\n", re.MULTILINE)


def read_sources(folder: Path) -> dict[str, str]:
    sources = [path.read_text() for path in sorted(folder.glob("*.mlir"))]
    return {name: source for source in sources for name in _EXPORT.findall(source)}


def read_assembly(folder: Path, names: Sequence[str]) -> dict[str, str]:
    text = "".join(path.read_text() for path in sorted(folder.glob("*.s")))
    assembly = {}
    for name in names:
        label = rf'^"?{re.escape(name)}(?:{WORKGROUP_SUFFIX})?"?:.*?^\.Lfunc_end'
        # The kernel is the longer of the two; the other is its launcher.
        if bodies := re.findall(label, text, re.MULTILINE | re.DOTALL):
            assembly[name] = _DEBUG_LINE.sub("", max(bodies, key=len)).removesuffix(".Lfunc_end")
    return assembly
