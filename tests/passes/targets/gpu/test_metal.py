import re
import struct

import pytest
import torch

from stridewise.core.artifact import Options
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.frontend.exporter import export_module
from stridewise.passes.targets.registry import resolve_target


class MaskedSoftmax(torch.nn.Module):
    def forward(self, x):
        return torch.softmax(x.masked_fill(x > 1, -torch.inf), -1).sqrt()


def loaded_sources(binary):
    """Yields each source that IREE's runtime would reach, reading only within the stated sizes."""
    for header in re.finditer(rb"MTL1\0{4}(.{8})\0{48}", binary, re.DOTALL):
        (size,) = struct.unpack("<Q", header[1])
        assert struct.unpack_from("<Q", binary, header.start() - 8) == (size + 64,)
        data = binary[header.end() : header.end() + size]

        def read(at, kind="<I", data=data):
            assert at % struct.calcsize(kind) == 0
            return struct.unpack_from(kind, data, at)[0]

        def child(table, field):
            at = table + read(table - read(table, "<i") + 4 + 2 * field, "<H")
            return at + read(at)

        libraries = child(read(0), 1)
        for at in range(libraries + 4, libraries + 4 + 4 * read(libraries), 4):
            code = child(child(at + read(at), 0), 1)
            assert data[code + 4 + read(code)] == 0
            yield data[code + 4 : code + 4 + read(code)].decode()


@pytest.mark.parametrize("stock", [False, True])
def test_every_kernel_turns_off_fast_math(stock):
    program = export_module(MaskedSoftmax(), (torch.ones(4, 32),), {})
    artifact = compile_source(program, resolve_target("metal"), Options(stock=stock))
    sources = list(loaded_sources(artifact.binary))
    assert len(sources) == artifact.binary.count(b"kernel void") > 0
    assert any("precise::sqrt(" in source for source in sources)
    for source in sources:
        assert source.startswith("#pragma METAL fp math_mode(safe)\n")
        assert source.rstrip().endswith("}")
        assert not re.search(r"fast::|\bsqrt\(", source.partition("kernel void")[2])
    listings = artifact.manifest.listings.values()
    assert {listing.assembly for listing in listings} == set(sources)
