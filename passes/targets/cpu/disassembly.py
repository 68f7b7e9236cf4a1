"""Disassembles CPU kernels. Having LLVM write the assembly too makes a compile 70% longer."""

import io
import re

import capstone
import iced_x86
from elftools.elf.elffile import ELFFile

# An address, a mnemonic and its operands.
_Line = tuple[int, str, str]
_JUMP = re.compile(r"j\w+|b|b\.\w+|[ct]bn?z")


def disassembled(binary: bytes, architecture: str) -> dict[str, str]:
    """Return the assembly of each kernel in an ELF file, by name.

    IREE strips the symbols but not the DWARF, so the names come from there.
    """
    read = _x86_lines if architecture == "x86_64" else _arm_lines
    elf = ELFFile(io.BytesIO(binary))
    found = {}
    for unit in elf.get_dwarf_info().iter_CUs():
        for entry in unit.get_top_DIE().iter_children():
            values = {name: each.value for name, each in entry.attributes.items()}
            if entry.tag == "DW_TAG_subprogram" and (address := values.get("DW_AT_low_pc")):
                (start,), name = elf.address_offsets(address), values["DW_AT_name"].decode()
                lines = read(binary[start : start + values["DW_AT_high_pc"]])
                found[name] = f"{name}:\n{_with_labels(lines)}"
    return found


def _x86_lines(code: bytes) -> list[_Line]:
    """Decode x86-64 code with iced, since capstone does not know the bf16 instructions."""
    form = iced_x86.Formatter(iced_x86.FormatterSyntax.GAS)
    form.space_after_operand_separator = form.gas_show_mnemonic_size_suffix = True
    form.uppercase_hex = form.branch_leading_zeros = False
    form.rip_relative_addresses = True
    return [
        (each.ip, form.format_mnemonic(each), form.format_all_operands(each))
        for each in iced_x86.Decoder(64, code)
    ]


def _arm_lines(code: bytes) -> list[_Line]:
    reader = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    reader.skipdata = True
    return [(address, name, rest) for address, _, name, rest in reader.disasm_lite(code, 0)]


def _with_labels(lines: list[_Line]) -> str:
    targets = {
        address: re.sub(r"#?\b(0x[0-9a-f]+|\d+)$", lambda at: f".L{int(at[1], 0):x}", operands)
        for address, name, operands in lines
        if _JUMP.fullmatch(name)
    }
    labels = {target.rpartition(" ")[2] for target in targets.values()}
    return "".join(
        f".L{address:x}:\n" * (f".L{address:x}" in labels)
        + f"\t{name}\t{targets.get(address, operands)}\n"
        for address, name, operands in lines
    )
