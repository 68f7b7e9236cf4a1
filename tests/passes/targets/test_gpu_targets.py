import re
from dataclasses import replace

import pytest
import torch

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.errors import CompileError, InvalidValueError, UnsupportedError
from stridewise.formats.upgrades import upgraded
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.targets.cuda import ptxas
from stridewise.passes.targets.cuda.targets import cuda_mismatch, cuda_target
from stridewise.passes.targets.registry import backend_for, resolve_target

HALF = sw.ConvSignature((1, 32, 16, 16), (32, 32, 3, 3), dtype=torch.float16, layout="NHWC")


@pytest.mark.parametrize(
    ("arch", "kib"), [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)]
)
def test_iree_is_told_each_cards_true_shared_memory(arch, kib):
    flags = " ".join(backend_for(resolve_target(f"cuda:sm_{arch}")).flags())
    assert f"max_workgroup_memory_bytes = {kib * 1024}," in flags


@pytest.mark.parametrize(
    ("arch", "ptx", "runs", "refuses"),
    [
        ("sm_80", "sm_80", "sm_120", "sm_75"),
        ("sm_90", "sm_90a", "sm_90", "sm_100"),
        ("sm_100", "sm_100", "sm_120", "sm_90"),
        ("sm_103", "sm_103", "sm_103", "sm_100"),
        ("sm_110", "sm_110", "sm_121", "sm_103"),
    ],
)
def test_each_architecture_gets_its_own_ptx(arch, ptx, runs, refuses):
    artifact = sw.compile(HALF, target=f"cuda:{arch}").artifact
    target = artifact.manifest.target
    assert re.search(rb"\.target (\w+)", artifact.binary)[1].decode() == ptx
    assert not cuda_mismatch(target, cuda_target(runs))
    assert cuda_mismatch(target, cuda_target(refuses))
    # Bundles of the first release do not name their PTX.
    first = upgraded(replace(artifact.manifest, target=replace(target, ptx=None)), 1)
    assert not cuda_mismatch(first.target, cuda_target("sm_80"))


def test_the_default_cuda_target_fits_the_gpus_with_least_shared_memory():
    wide = sw.MatmulSignature((4096, 4096), (4096, 4096), dtype="float16")
    portable, a100 = (sw.compile(wide, target=f"cuda:{name}") for name in ("portable", "sm_80"))
    needs = [
        max(d.resources["shared_memory_bytes"] for d in k.dispatches) for k in (portable, a100)
    ]
    assert needs[0] <= 99 * 1024 < needs[1]
    assert resolve_target("cuda") == portable.artifact.manifest.target
    # An A100's tuned schedules must not reach it either.
    assert resolve_target("cuda").machine != resolve_target("cuda:sm_80").machine


def test_a_name_without_an_architecture_means_the_device_or_else_a_default():
    card = replace(resolve_target("cuda:sm_90"), processors=114)
    assert resolve_target("cuda", card) == resolve_target("auto", card) == card
    assert resolve_target("cuda:sm_86", card).arch == "sm_86"
    assert resolve_target("cuda").name == "cuda:sm_80"
    assert resolve_target("vulkan", card).name == "vulkan:generic"
    assert resolve_target("auto").backend == "cpu"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("cuda:sm_70", "sm_75 or later"),
        ("cuda:hopper", "sm_90"),
        ("rocm", "rocm:gfx942"),
        ("rocm:gfx803", "rocm:gfx942"),
        ("vulkan:voodoo", "generic"),
        ("metal:m9", "no architecture"),
        ("tpu", "auto"),
    ],
)
def test_a_bad_target_says_what_would_do(name, hint):
    with pytest.raises((InvalidValueError, UnsupportedError), match=hint):
        resolve_target(name)


def test_what_a_target_cannot_do_is_refused():
    without_halves = replace(resolve_target("vulkan:generic"), half_types=())
    with pytest.raises(UnsupportedError, match="float16, which vulkan:generic does not support"):
        compile_source(HALF, without_halves, Options())
    with pytest.raises(UnsupportedError, match="float64, which metal"):
        sw.compile(torch.nn.ReLU(), (torch.ones(4, dtype=torch.float64),), target="metal")
    with pytest.raises(UnsupportedError, match="can address 2 GiB"):
        sw.compile(replace(HALF, input_shape=(200_000, 32, 16, 16)), target="metal")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cuda:sm_75", None),
        ("cuda:sm_90", "wgmma.mma_async"),
        ("cuda:sm_100", "mma.sync"),
        ("cuda:sm_120", "mma.sync"),
        ("rocm:gfx90a", "v_mfma"),
        ("rocm:gfx1100", "v_wmma"),
    ],
)
def test_the_static_report_agrees_with_the_assembly(target, instruction):
    manifest = sw.compile(HALF, target=target).artifact.manifest
    dispatch = manifest.dispatches[0]
    known, assembly = dispatch.resources, manifest.listings[dispatch.name].assembly
    assert known["matrix_instructions"] == assembly.count(instruction or "mma.sync")
    assert bool(known["matrix_instructions"]) == bool(instruction)
    assert 0 < known["shared_memory_bytes"] <= manifest.target.shared_memory_bytes
    assert known["workgroup_size"] % manifest.target.subgroup_size == 0
    if target.startswith("rocm") or ptxas.ptxas_path():
        assert 8 < known["registers"] <= 512
        assert known["spill_bytes"] == 0


def test_spirv_is_read_as_its_translation_to_metal_reads():
    manifest = sw.compile(replace(HALF, dtype=torch.float32), target="metal").artifact.manifest
    (dispatch,) = manifest.dispatches
    source = manifest.listings[dispatch.name].assembly
    shared = 0
    for struct in re.findall(r"threadgroup (\w+) _workgroup_mem", source):
        array = re.search(rf"struct {struct}\s+{{\s+spvUnsafeArray<float(\d?), (\d+)>", source)
        shared += 4 * int(array[1] or 1) * int(array[2])
    assert dispatch.resources["shared_memory_bytes"] == shared > 0
    assert dispatch.resources["workgroup_size"] % 32 == 0
    assert "registers" not in dispatch.resources


def test_spills_are_read_from_ptxas():
    report = (
        "ptxas info    : Compiling entry function 'k' for 'sm_80'\n"
        "    48 bytes stack frame, 44 bytes spill stores, 52 bytes spill loads\n"
        "ptxas info    : Used 255 registers, used 1 barriers, 1024 bytes smem\n"
    )
    expected = {"registers": 255, "spill_bytes": 44, "shared_memory_bytes": 1024}
    assert ptxas.read_report(report) == {"k": expected}


@pytest.mark.skipif(not ptxas.ptxas_path(), reason="no ptxas")
def test_ptxas_says_when_it_serializes_wgmma(tmp_path):
    def report(before_waiting):
        ptx = tmp_path / "k.ptx"
        product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
        product += "{a, b, c, d}, p, p, 1, 1, 1, 0, 0;"
        ptx.write_text(
            ".version 8.0\n.target sm_90a\n.address_size 64\n.entry k(.param .u64 at) {\n"
            ".reg .f32 a, b, c, d; .reg .u64 p; ld.param.u64 p, [at];\n"
            "ld.global.v4.f32 {a, b, c, d}, [p]; wgmma.fence.sync.aligned;\n"
            f"{product} {before_waiting} {product}\n"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\n"
            "st.global.v4.f32 [p], {a, b, c, d}; ret; }\n"
        )
        return ptxas.assemble(ptx, "sm_90a")["k"]

    assert "serialized_wgmma" not in report("")
    assert report("st.global.f32 [p], a;")["serialized_wgmma"]
    assert report("wgmma.commit_group.sync.aligned; st.global.f32 [p], a;")["serialized_wgmma"]


@pytest.mark.skipif(not ptxas.ptxas_path(), reason="no ptxas")
def test_bad_ptx_fails_but_an_old_ptxas_only_leaves_registers_unknown(tmp_path):
    ptx = tmp_path / "k.ptx"
    ptx.write_text(".version 7.6\n.target sm_80\nnonsense;\n")
    with pytest.raises(CompileError, match="ptxas rejects"):
        ptxas.assemble(ptx, "sm_80")
    assert ptxas.assemble(ptx, "sm_999") == {}
