"""A kernel's machine code as text. Having LLVM write it as well makes a compile 70% longer."""

import io
import re
from typing import Any

import capstone
from elftools.elf.elffile import ELFFile

_MACHINES = {
    "x86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}
_JUMP = re.compile(r"j\w+|b|b\.\w+|[ct]bn?z")


def disassembled(binary: bytes, architecture: str, wanted: re.Pattern[str]) -> dict[str, str]:
    """The functions of an ELF file whose names match, by name."""
    reader = capstone.Cs(*_MACHINES[architecture])
    reader.skipdata = True
    if architecture == "x86_64":
        reader.syntax = capstone.CS_OPT_SYNTAX_ATT
    elf = ELFFile(io.BytesIO(binary))
    found = {}
    table: Any = elf.get_section_by_name(".symtab")
    for symbol in table.iter_symbols():
        if symbol["st_info"]["type"] == "STT_FUNC" and wanted.fullmatch(symbol.name):
            (start,) = elf.address_offsets(symbol["st_value"])
            lines = list(reader.disasm_lite(binary[start : start + symbol["st_size"]], 0))
            found[symbol.name] = f"{symbol.name}:\n{_with_labels(lines)}"
    return found


def _with_labels(lines: list[tuple[int, int, str, str]]) -> str:
    targets = {
        address: re.sub(r"#?\b(0x[0-9a-f]+|\d+)$", lambda at: f".L{int(at[1], 0):x}", operands)
        for address, _, name, operands in lines
        if _JUMP.fullmatch(name)
    }
    labels = {target.rpartition(" ")[2] for target in targets.values()}
    return "".join(
        f".L{address:x}:\n" * (f".L{address:x}" in labels)
        + f"\t{name}\t{targets.get(address, operands)}\n"
        for address, _, name, operands in lines
    )
