"""Each kernel's IR and assembly, from the files that iree-compile dumps."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from stridewise.core.artifact import Listing, Stage, plain_symbol

DUMP_SOURCES = "--iree-hal-dump-executable-sources-to=."
_EXPORT = re.compile(r'hal\.executable\.export public @"?([\w$.]+)')
_CODE_SUFFIXES = (".s", ".ptx", ".spv", ".rocmasm", ".metal")
# A program keeps this many characters of its stages, and as many again of its listings.
_TEXT_BUDGET = 4 * 2**20


def read_sources(folder: Path) -> dict[str, str]:
    """Return each kernel's source IR, by name, from the files dumped in `folder`."""
    sources = [path.read_text() for path in sorted(folder.glob("*.mlir"))]
    return {name: source for source in sources for name in _EXPORT.findall(source)}


def abridged(
    stages: Sequence[Stage], listings: Mapping[str, Listing]
) -> tuple[list[Stage], dict[str, Listing]]:
    """Cut the longest stages and listings to a budget, as every load and profile carries them."""
    limit = _longest_affordable([stage.ir for stage in stages])
    stages = [Stage(stage.name, _cut(stage.ir, limit)) for stage in stages]
    limit = _longest_affordable([t for k in listings.values() for t in (k.ir, k.assembly) if t])
    return stages, {
        name: Listing(k.ir and _cut(k.ir, limit), k.assembly and _cut(k.assembly, limit))
        for name, k in listings.items()
    }


def _longest_affordable(texts: Sequence[str]) -> int:
    """Return the length to which texts must be cut so that together they fit the budget."""
    left = _TEXT_BUDGET
    for taken, length in enumerate(sorted(map(len, texts))):
        if length > (share := left // (len(texts) - taken)):
            return share
        left -= length
    return _TEXT_BUDGET


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = text[:limit].rpartition("\n")[0]
    return f"{kept}\n// Cut short: `stridewise compile --dump` writes all of it.\n"


def write_dump(
    folder: Path, stages: Sequence[Stage], sources: Mapping[str, str], dumped: Path | None
) -> None:
    """Write to `folder` the IR after each pass, each kernel's IR, and the code in `dumped`."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, stage in enumerate(stages):
        (folder / f"{number}-{stage.name}.mlir").write_text(stage.ir)
    for name, source in sources.items():
        (folder / f"kernel-{plain_symbol(name)}.mlir").write_text(source)
    for path in dumped.iterdir() if dumped else ():
        if path.suffix in _CODE_SUFFIXES:
            shutil.copyfile(path, folder / (plain_symbol(path.stem) + path.suffix))
