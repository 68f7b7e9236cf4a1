"""A kernel's machine code as text. Having LLVM write it as well makes a compile 70% longer."""

import io
import re

import capstone
from elftools.elf.elffile import ELFFile

_MACHINES = {
    "x86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}
_JUMP = re.compile(r"j\w+|b|b\.\w+|[ct]bn?z")


def disassembled(binary: bytes, architecture: str) -> dict[str, str]:
    """The kernels of an ELF file, by name. IREE strips its symbols, but not its DWARF."""
    reader = capstone.Cs(*_MACHINES[architecture])
    reader.skipdata = True
    if architecture == "x86_64":
        reader.syntax = capstone.CS_OPT_SYNTAX_ATT
    elf = ELFFile(io.BytesIO(binary))
    found = {}
    for unit in elf.get_dwarf_info().iter_CUs():
        for entry in unit.get_top_DIE().iter_children():
            values = {name: each.value for name, each in entry.attributes.items()}
            if entry.tag == "DW_TAG_subprogram" and (address := values.get("DW_AT_low_pc")):
                (start,), name = elf.address_offsets(address), values["DW_AT_name"].decode()
                lines = reader.disasm_lite(binary[start : start + values["DW_AT_high_pc"]], 0)
                found[name] = f"{name}:\n{_with_labels(list(lines))}"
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
