from dataclasses import replace

from support.made_up import case, kernel

import stridewise as sw
from stridewise.core.artifact import Glossary
from stridewise.core.dtypes import F32
from stridewise.core.spec import TensorSpec
from stridewise.tui.code_lines import without_locations

MATRICES = (TensorSpec("a", (4, 8), F32, (1, 0)), TensorSpec("b", (8,), F32, (0,)))
ROWS = (
    replace(kernel("host, before forward", 100), runs_in="host"),
    replace(kernel("conv_1", 200, module="down.0.conv", source="net.py:3"), phase="forward"),
    replace(kernel("group_norm_1", 100, module="down.0.norm"), phase="forward"),
    replace(kernel("matmul_1", 30, module="head", operands=MATRICES), phase="forward"),
    replace(kernel("group_norm_dx_1", 270, module="down.0.norm"), phase="backward"),
    replace(kernel("conv_dx_1", 300, module="down.0.conv", source="net.py:3"), phase="backward"),
)
GLOSSARY = Glossary(
    {"down.0": "Block", "down.0.conv": "Conv2d", "down.0.norm": "GroupNorm", "head": "Linear"},
    {"net.py:3": "x = self.conv([b]x)"},
)
STEP = case("step", 1000, op="step", kernels=ROWS, glossary=GLOSSARY, command=None, signature=None)


async def test_a_step_is_a_tree_classes_and_a_timeline(dashboard, save):
    async with dashboard(save([STEP]), size=(160, 40)) as user:
        assert "net.py:3 x = self.conv([b]x)" in user.line("source")
        await user.press("m")
        assert "87.0%" in user.line("▾ 0: Block (4)")
        assert "500 us forward 200 us, backward 300 us" in user.line("▾ conv: Conv2d (2)")
        assert "▌" in user.line("conv_dx_1") and "group_norm_1" not in user.screen
        await user.click("▸ norm: GroupNorm", times=2)
        assert "group_norm_1" in user.screen
        await user.press("2")
        assert "37.0%" in user.line("▸ GroupNorm (2)")
        await user.press("3")
        lane = user.line("down.0.conv")
        assert 0 < lane.index("█") < lane.index("▄") and lane.count("▄") > lane.count("█")


async def test_layouts_are_letters(dashboard, save):
    async with dashboard(save([STEP]), size=(300, 40)) as user:
        assert "CR V 4x8 8" in user.line("matmul_1")


async def test_an_unverified_model_is_not_counted_as_ok(dashboard, save):
    async with dashboard(save([replace(STEP, error=None)])) as user:
        assert "? unverified 1" in user.screen and "✓" not in user.screen


async def test_a_bundle_opens_with_no_card(dashboard, tmp_path):
    sw.compile(sw.MatmulSignature((64, 32), (32, 48)), target="rocm:gfx942").save(
        tmp_path / "a.swb"
    )
    async with dashboard(tmp_path / "a.swb", size=(160, 40)) as user:
        assert "compiled, not run" in user.screen and "RC/RC/RC" in user.screen
        assert "% grid" in user.line("▌matmul_64x32") and "Re-run" not in user.screen


def test_locations_go_and_the_rest_stays():
    ir = '#loc1 = loc("a)b":1:0)\n%0 = alloc() loc(fused["f(":2:0, callsite(#loc1 at #loc)]) : x'
    assert without_locations(ir) == "%0 = alloc() : x"
