async def test_a_kernel_shows_its_facts_and_searchable_code(dashboard, run):
    async with dashboard(run) as user:
        await user.press("tab", "enter")
        assert "net.py:12" in user.line("source")
        assert "stem.conv" in user.line("module")
        assert "direct tile(k=24,w=4) (untuned)" in user.line("schedule")
        assert "4x3x32x32 3072,1,96,3 0,2,3,1 NHWC float32 48.0 KiB" in user.line("image")
        assert "16,384" in user.line("shared bytes")
        assert "40 samples" in user.screen
        await user.click("2 IR")
        assert "tensor.pad" in user.screen
        await user.press("3")
        assert "vfmadd" not in user.screen
        await user.press("slash", *"FMA", "enter")
        assert "vfmadd231ps" in user.screen and "/FMA: 1 of 2" in user.screen
        await user.press("n")
        assert "vfmadd132ps" in user.screen and "vfmadd231ps" not in user.screen
        await user.press("N", "slash", "left_parenthesis", "enter")
        assert "no match" in user.screen
        await user.press("escape")
        assert "Kernels of tiny net" in user.screen


async def test_an_untimed_kernel_says_so(dashboard, run):
    async with dashboard(run) as user:
        await user.press("tab", "end", "enter")
        assert user.screen.count("Not measured.") == 2
        await user.press("3")
        assert "Not recorded for this kernel." in user.screen


async def test_a_case_shows_overhead_memory_and_each_pass(dashboard, run):
    async with dashboard(run) as user:
        await user.press("enter")
        assert "1.10 ms +" in user.line("│ stridewise")
        assert "2.20 ms - +1.10 ms" in user.line("│ torch")
        assert "75%" in user.line("saved by sharing")
        await user.press("2", "down")
        assert "This pass changed nothing." in user.screen
        await user.press("down")
        assert "fold-pad  +1 -1" in user.screen
        assert "- %0 = tensor.pad" in user.line("tensor.pad")
        assert "2 + %0 = stridewise.conv" in user.line("stridewise.conv")
        await user.press("w", "slash", *"pad", "enter")
        assert "tensor.pad" not in user.screen and "/pad: no match" in user.screen
        await user.press("3")
        assert "--iree-opt-level=O2" in user.screen


async def test_a_failed_case_shows_its_reason(dashboard, run):
    async with dashboard(run) as user:
        await user.press("x", "enter")
        assert "the compiler crashed" in user.line("reason")
        await user.press("2")
        assert "holds no IR" in user.screen


async def test_the_roofline_marks_the_kernel_beside_the_bandwidth_curve(dashboard, run):
    async with dashboard(run, size=(130, 40)) as user:
        assert "60%" in user.line("conv_7x7")
        await user.press("tab", "enter", "4")
        assert "300 us for 60,000,000 operations at 200 GFLOP/s" in user.screen
        assert "Read GB/s by working set" in user.screen
        # In each plot, and in each legend.
        assert user.screen.count("◆") == 4
        await user.press("escape", "down", "enter", "4")
        assert "No roofline" in user.screen
