"""Arm's dot products reach the assembly. `scripts/aarch64.py` runs them, under qemu."""

import re

import pytest
from support.several import Several

import stridewise as sw

MIXED, BF16 = {"dtype": "int8", "unsigned_input": True}, {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("cpu", "wanted"), [("neoverse-n1", {"sdot"}), ("neoverse-v2", {"usdot", "bfdot"})]
)
def test_each_processor_takes_the_dot_products_that_it_has(cpu, wanted):
    shapes = (1, 64, 2, 2), (16, 64, 1, 1)
    both = Several([sw.ConvSignature(*shapes, layout="NHWC", **each) for each in (MIXED, BF16)])
    listings = sw.compile(both, target=f"cpu:{cpu}").artifact.manifest.listings
    assembly = "".join(each.assembly for each in listings.values())
    assert set(re.findall(r"\t(\w+dot)\t", assembly)) == wanted
