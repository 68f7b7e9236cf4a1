"""Arm's dot products reach the assembly. `scripts/aarch64.py` runs them, under qemu."""

import re

import pytest

import stridewise as sw


@pytest.mark.parametrize(
    ("cpu", "fields", "wanted"),
    [
        ("neoverse-n1", {"dtype": "int8", "unsigned_input": True}, {"sdot"}),
        ("neoverse-v2", {"dtype": "int8"}, {"sdot"}),
        ("neoverse-v2", {"dtype": "int8", "unsigned_input": True}, {"usdot"}),
        ("neoverse-v2", {"dtype": "bfloat16"}, {"bfdot"}),
    ],
)
def test_each_processor_takes_the_dot_product_that_it_has(cpu, fields, wanted):
    signature = sw.ConvSignature((1, 64, 4, 4), (32, 64, 1, 1), layout="NHWC", **fields)
    listings = sw.compile(signature, target=f"cpu:{cpu}").artifact.manifest.listings
    assembly = "".join(each.assembly for each in listings.values())
    assert set(re.findall(r"\t(\w+dot)\t", assembly)) == wanted
