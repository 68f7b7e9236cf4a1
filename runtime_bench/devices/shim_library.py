"""Builds an ELF shared library with no code, whose one symbol is an address in this process.

It takes no C compiler to make, and holds nothing that depends on the instruction set.
"""

import ctypes
import struct
import sys
import tempfile

from iree import _runtime_libs

from stridewise.errors import DeviceError

# These are Elf64_Ehdr, Elf64_Phdr, Elf64_Dyn and Elf64_Sym.
_HEADER, _SEGMENT = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ")
_ENTRY, _SYMBOL = struct.Struct("=qQ"), struct.Struct("=IBBHQQ")
_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB = 0, 4, 5, 6
_DT_STRSZ, _DT_SYMENT, _DT_SONAME = 10, 11, 14
_SEGMENTS, _ENTRIES = 3, 7
_READ_WRITE, _GLOBAL_FUNCTION, _LARGEST_PAGE = 6, 0x12, 2**16
# The loader leaves such a symbol's value as it is, from glibc 2.28 on, as IREE's wheels need.
_SHN_ABS = 0xFFF1


def load_shim(name: str, symbol: str, address: int) -> None:
    """Load a library named `name`, in which `symbol` resolves to `address`.

    From then on, opening `name` in this process finds that library, whatever is installed.
    """
    if sys.platform != "linux":
        raise DeviceError("IREE's runtime can use the simulated GPU only on Linux")
    with tempfile.NamedTemporaryFile(prefix="stridewise-", suffix=".so") as file:
        file.write(_image(name, symbol, address))
        file.flush()
        ctypes.CDLL(file.name)


def _image(name: str, symbol: str, address: int) -> bytes:
    strings = f"\0{symbol}\0{name}\0".encode()
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    # One bucket and two symbols, the bucket's first symbol, and the end of each symbol's chain.
    hashes = struct.pack("=5I", 1, 2, 1, 0, 0)
    entries_at, entries_size = _HEADER.size + _SEGMENTS * _SEGMENT.size, _ENTRIES * _ENTRY.size
    symbols_at = entries_at + entries_size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    size = strings_at + len(strings)
    segments = (
        (_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, _LARGEST_PAGE),
        (_PT_DYNAMIC, _READ_WRITE, *[entries_at] * 3, entries_size, entries_size, 8),
        # Otherwise the loader would make every stack executable, or refuse to.
        (_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
    )
    entries = {
        _DT_SONAME: len(symbol) + 2,
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(strings),
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    tables = [_SEGMENT.pack(*s) for s in segments] + [_ENTRY.pack(*e) for e in entries.items()]
    return b"".join((_header(), *tables, symbols, hashes, strings))


def _header() -> bytes:
    """Return an ELF header for the same machine as IREE's own library."""
    with open(_runtime_libs._runtime.__file__, "rb") as own:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(own.read(_HEADER.size))
    tables = (_HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0)
    return _HEADER.pack(identity, _ET_DYN, machine, version, 0, *tables)
