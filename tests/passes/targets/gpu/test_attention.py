"""Fused attention on the simulated card, and on Vulkan with AMD's instructions emulated."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.attentions import attention_faults_by_seed
from support.checks import Function
from support.matrix_emulation import emulated

import stridewise as sw
from stridewise.core.artifact import MATRIX_INSTRUCTIONS, SPILL_BYTES, Options
from stridewise.dynamo import settings
from stridewise.dynamo.recording import recorded_calls
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.frontend.decompositions import decompositions
from stridewise.passes.targets.gpu import attention_warps
from stridewise.passes.targets.gpu.matrix_units import UNITS
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.measure.verification import verify


def heads(count, tokens, depth, dtype):
    return torch.randn(1, tokens, count, depth).to(dtype).transpose(1, 2).requires_grad_()


def hiding_mask(dtype):
    """One query sees nothing."""
    mask = torch.randn(1, 1, 37, 70).masked_fill(torch.rand(37, 70) < 0.3, -math.inf)
    mask[..., 3, :] = -math.inf
    return mask.to(dtype)


# The heads of queries and of keys, the queries, the keys, the depth, the type and the options.
CASES = {
    "causal and grouped": (4, 2, 130, 130, 32, torch.half, {"is_causal": True, "enable_gqa": True}),
    "causal with more keys": (1, 1, 20, 90, 16, torch.half, {"is_causal": True}),
    "masked": (2, 2, 37, 70, 40, torch.bfloat16, {"attn_mask": hiding_mask(torch.bfloat16)}),
    "odd depth": (2, 2, 17, 9, 5, torch.half, {"scale": 0.7}),
}


def check(case, device):
    count, shared, queries, keys, depth, dtype, options = CASES[case]
    args = [heads(*sizes, depth, dtype) for sizes in ((count, queries), *[(shared, keys)] * 2)]
    gradient = heads(count, queries, depth, dtype).detach()

    def results(function, *args):
        return [y := function(*args), *torch.autograd.grad(y, args, gradient.to(y.dtype))]

    torch.compiler.reset()
    ours = torch.compile(
        lambda *args: F.scaled_dot_product_attention(*args, **options),
        backend="stridewise",
        options={"device": device, "strict": True},
    )
    with recorded_calls() as calls:
        found = results(ours, *args)
    wide = {name: v.double() if torch.is_tensor(v) else v for name, v in options.items()}
    exact = results(partial(F.scaled_dot_product_attention, **wide), *(x.double() for x in args))
    assert verify([x.detach() for x in found], [x.detach() for x in exact]).fault is None
    names = [each.name.split("_")[:2] for call in calls for each in call.kernel.dispatches]
    assert [name[0] for name in names] == ["attention"] * 4
    return calls


@pytest.mark.parametrize("case", CASES)
def test_on_the_simulated_card(case):
    kernel = check(case, "cuda-sim")[0].kernel
    assert len(kernel.dispatches[0].operands) == 4 + (case == "masked")


def test_hidden_tiles_are_skipped_whether_a_flag_or_a_mask_hides_them():
    args, products = [heads(1, 512, 16, torch.half).detach() for _ in range(3)], []
    future = torch.full((512, 512), -math.inf).triu(1).half()
    for causal, masks in (False, []), (True, []), (False, [future]):
        function = Function(partial(F.scaled_dot_product_attention, is_causal=causal))
        kernel = sw.compile(function, [*args, *masks], device="cuda-sim")
        kernel(*args, *masks)
        products.append(kernel.session.counters[-1].matrix_instructions)
    assert products[1] == products[2] == products[0] * 10 / 16


@pytest.mark.parametrize(("target", "seeds"), [("cuda:sm_90", (0, 1, 2)), ("cuda:sm_80", (3, 4))])
def test_random_signatures(target, seeds):
    assert attention_faults_by_seed(target, seeds) == {}


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("unit", "case"),
    [("mfma", "causal with more keys"), ("wmma", "odd depth"), ("wmma12", "odd depth")],
)
def test_amds_layouts_with_the_instruction_emulated(monkeypatch, tmp_path, unit, case):
    target_for = settings.BackendSettings.target_for
    monkeypatch.setattr(attention_warps, "matrix_unit", lambda _, t: emulated(UNITS[unit], t))
    monkeypatch.setattr(attention_warps.PortableWarp, "padding", 4)
    monkeypatch.setattr(
        settings.BackendSettings,
        "target_for",
        lambda *args: replace(target_for(*args), matrix_types=("float16",)),
    )
    check(case, "vulkan")


@pytest.mark.parametrize("target", ["cuda:sm_86", "rocm:gfx942", "rocm:gfx1100", "rocm:gfx1201"])
def test_deep_heads_use_matrix_units_and_do_not_spill(target):
    args = [heads(8, 512, 128, torch.bfloat16).detach() for _ in range(3)]
    function = Function(partial(F.scaled_dot_product_attention, is_causal=True))
    (dispatch,) = sw.compile(function, args, target=target).dispatches
    assert dispatch.resources[MATRIX_INSTRUCTIONS] > 0 == dispatch.resources[SPILL_BYTES]


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_cudas_own_ops_are_rewritten_to_the_same_values(name):
    """They cannot run here, so their shapes come from the meta device."""
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention").default
    args = [heads(2, 20, 8, torch.half).detach() for _ in range(3)]
    rest = () if name == "flash" else (None, True)
    ours = decompositions()[op](*args, *rest, is_causal=True)
    theirs = op(*(x.to("meta") for x in args), *rest, is_causal=True)
    assert len(ours) == len(theirs)
    assert (ours[0].stride(), ours[1].shape) == (theirs[0].stride(), theirs[1].shape)
    torch.testing.assert_close(
        ours[0], F.scaled_dot_product_attention(*args, is_causal=True), atol=2e-3, rtol=2e-3
    )


def test_a_warp_takes_two_bands_where_that_still_fills_the_card():
    args = [heads(1, tokens, 16, torch.half).detach() for tokens in (520, 70, 70)]
    function = Function(partial(F.scaled_dot_product_attention, is_causal=True))
    small = replace(resolve_target("cuda:sm_80"), processors=1)
    kernel = sw.Kernel(compile_program(sw.export(function, args), small, Options()), "cuda-sim")
    assert verify([kernel(*args)], [function(*(x.double() for x in args))]).fault is None
    # Workgroups, tiles, products, blocks of queries and of keys, and halves of a block.
    assert kernel.session.counters[0].matrix_instructions == 5 * 2 * 2 * 8 * 4 * 2
