from support.made_up import case


async def test_lists_the_changes_worst_first(dashboard, run, baseline):
    async with dashboard(run, baseline) as user:
        names = ["conv crashed", "conv medium", "tiny net", "conv small", "conv gone", "conv off"]
        assert user.order(*names) == names
        assert "broken ✗ failed the compiler crashed" in user.line("conv crashed")
        assert "slower +100.0% 100 us 200 us" in user.line("conv medium")
        assert "faster -50.0%" in user.line("conv small")
        assert "only before" in user.line("conv gone")
        assert "3.13.0 before, 3.14.0 after" in user.line("Warning")
        assert "Drift cannot be told" in user.screen
        await user.press("i")
        assert user.order(*names) == names[::-1]
        await user.press("i", "down", "down")
        assert "+200 us stem.conv - - 200 us added" in user.line("pack_image")
        await user.press("tab", "enter")
        assert "stem.conv" in user.line("module")
        await user.press("escape", "tab", "down", "down", "enter")
        assert "old.swp" in user.line("conv gone")
        await user.press("escape", "escape")
        assert "share of time" in user.screen
        await user.press("d")
        assert "old.swp → run.swp" in user.screen


async def test_asks_for_a_baseline(dashboard, run, baseline, save):
    save([case("other")], "unrelated.swp")
    async with dashboard(run) as user:
        await user.press("d")
        await user.click("old.swp", times=2)
        assert "4 cases in both runs" in user.screen
        await user.press("b")
        await user.click("unrelated.swp", times=2)
        assert "no case in common" in user.screen
        await user.press("escape")
        assert "share of time" in user.screen
