import re

import pytest
import torch

import stridewise as sw
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.targets.vulkan.radv import compile_with_radv, radv_manifest
from stridewise.runtime_bench.profiles.occupancy import occupancy_of

HALF = sw.ConvSignature((1, 32, 16, 16), (32, 32, 1, 1), dtype=torch.float16, layout="NHWC")

pytestmark = pytest.mark.skipif(not radv_manifest(), reason="no RADV (mesa-vulkan-drivers)")


def test_registers_come_from_radv_and_are_absent_without_it(monkeypatch, tmp_path):
    manifest = sw.compile(HALF, target="vulkan:rdna2").artifact.manifest
    (dispatch,) = manifest.dispatches
    assembly = manifest.listings[dispatch.name].assembly.partition("RADV compiles this to")[2]
    highest = max(map(int, re.findall(r"\bv(?:\[\d+:)?(\d+)", assembly)))
    assert highest < dispatch.resources["registers"] <= 256
    assert dispatch.resources["spill_bytes"] == 0
    assert 0 < occupancy_of(dispatch, manifest.target).fraction < 1

    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path))
    (dispatch,) = sw.compile(HALF, target="vulkan:rdna2").dispatches
    assert dispatch.resources.keys() == {
        "shared_memory_bytes",
        "workgroup_size",
        "matrix_instructions",
    }


def test_a_module_that_radv_cannot_compile_has_no_figures(tmp_path):
    (module := tmp_path / "k.spv").write_bytes(bytes(64))
    assert compile_with_radv(module, "k", resolve_target("vulkan:rdna2")) is None
