"""Turns off Metal's fast math in each kernel's source, since IREE's runtime leaves it on.

Fast math assumes that there are no infinities and no NaNs, and it reorders sums. A pragma ends that
for operators, from macOS 15 on. It does not reach the library's functions, whose precise versions
must be called by name.
"""

import re
import struct
from collections.abc import Iterator

_PRAGMA = "#pragma METAL fp math_mode(safe)\n"
_USING = "using namespace metal;\n"
_OF_ONE = "acos acosh asin asinh atan atanh cos cosh exp exp2 log log2 rsqrt sin sinh sqrt tan tanh"
_ARGUMENTS = dict.fromkeys(_OF_ONE.split(), "x") | dict.fromkeys(("fmod", "pow", "powr"), "xy")
_CALL = re.compile(rf"(?<![\w:])({'|'.join(_ARGUMENTS)})\(")

_DATA = re.compile(r'(hal\.executable\.binary .*?data = )dense<"0x(\w+)"> : vector<\d+xi8>')
# IREE puts a header before the flatbuffer, with the flatbuffer's size at this offset.
_MAGIC, _HEADER_BYTES, _SIZE_AT = b"MTL1", 64, 8
# These are the numbers of ExecutableDef.libraries, LibraryDef.source and MSLSourceDef.code.
_LIBRARIES, _SOURCE, _CODE = 1, 0, 1


def safe_source(source: str) -> str:
    """Return Metal source with the pragma, and with the precise version of each f32 function."""
    head, _, body = source.partition(_USING)
    overloads = "".join(
        line for name in sorted({*_CALL.findall(body)}) for line in _overloads(name)
    )
    body = _CALL.sub(r"safe_\1(", body).replace("fast::", "precise::")
    return _PRAGMA + head + _USING + overloads + body


def _overloads(name: str) -> Iterator[str]:
    """Yield the definitions of `safe_<name>`. Only f32 has precise versions; f16 keeps its own."""
    names = _ARGUMENTS[name]
    for kind in ("T", "float", "float2", "float3", "float4"):
        template, space = ("template<typename T> ", "") if kind == "T" else ("", "precise::")
        signature = f"{kind} safe_{name}({', '.join(f'{kind} {each}' for each in names)})"
        yield f"{template}inline {signature} {{ return {space}{name}({', '.join(names)}); }}\n"


def safe_executables(module: str) -> str:
    """Return the text of a module with `safe_source` in each of its serialized executables."""

    def amended(found: re.Match[str]) -> str:
        data = _safe_executable(bytes.fromhex(found[2]))
        return f'{found[1]}dense<"0x{data.hex().upper()}"> : vector<{len(data)}xi8>'

    return _DATA.sub(amended, module)


def _safe_executable(executable: bytes) -> bytes:
    """Append each new source and point at it, so that no other offset in the flatbuffer moves."""
    assert executable.startswith(_MAGIC), "IREE's format for Metal has changed"
    data = bytearray(executable)
    libraries = _follow(data, _field(data, _follow(data, _HEADER_BYTES), _LIBRARIES))
    for number in range(_word(data, libraries)):
        library = _follow(data, libraries + 4 + 4 * number)
        pointer = _field(data, _follow(data, _field(data, library, _SOURCE)), _CODE)
        start = _follow(data, pointer) + 4
        old = slice(start, start + _word(data, start - 4))
        source = safe_source(data[old].decode()).encode()
        # Zeros take no room in a compressed file, and mislead nobody who reads the binary.
        data[old] = bytes(old.stop - old.start)
        data += bytes(-len(data) % 4)
        struct.pack_into("<I", data, pointer, len(data) - pointer)
        data += struct.pack("<I", len(source)) + source + bytes(4 - len(source) % 4)
    struct.pack_into("<Q", data, _SIZE_AT, len(data) - _HEADER_BYTES)
    return bytes(data)


def _word(data: bytearray, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little", signed=True)


def _follow(data: bytearray, pointer: int) -> int:
    return pointer + _word(data, pointer)


def _field(data: bytearray, table: int, number: int) -> int:
    """Return where a table's field lies. Its vtable lists the fields after two sizes."""
    entry = table - _word(data, table) + 4 + 2 * number
    return table + int.from_bytes(data[entry : entry + 2], "little")
