from support.made_up import ENVIRONMENT, case

from stridewise.runtime_bench.profiles.store import ProfileWriter

CASES = ("tiny net", "conv small", "conv medium", "conv crashed", "conv off")
NET, SMALL, MEDIUM, CRASHED, OFF = CASES


async def test_shows_where_the_time_goes_and_what_went_wrong(dashboard, run):
    async with dashboard(run) as user:
        assert user.order(*CASES) == list(CASES)
        assert "68.8% ━━━━━━━━━━ 1.10 ms 2.00x 60% - 1" in user.line(NET)
        assert "200 us - - 25%" in user.line(MEDIUM)
        assert "✗ failed the compiler crashed" in user.line(CRASHED)
        assert "✗ wrong relative error 3e-1" in user.line(OFF)
        assert "in copies" not in user.line("Kernels of tiny net"), "its fill was not timed"
        assert "════" in user.line("pack_image")
        assert "fill_00000000 - - - -" in user.line("fill_")
        await user.press("x")
        assert "Kernels of conv crashed" in user.screen
        await user.press("x")
        assert "conv_0123abcd - - - - - tuned" in user.line("conv_0123abcd")


async def test_sorts_by_value_with_the_unmeasured_last(dashboard, run):
    async with dashboard(run) as user:
        await user.press("s")
        assert user.order(*CASES) == [NET, MEDIUM, SMALL, CRASHED, OFF]
        await user.press("i")
        assert user.order(*CASES) == [SMALL, MEDIUM, NET, CRASHED, OFF]
        await user.click("case ")
        assert user.order(*CASES) == sorted(CASES)


async def test_every_column_can_be_reached_at_80x24(dashboard, run):
    async with dashboard(run, size=(80, 24)) as user:
        assert "Quit" in user.line("Filter")
        assert "≈GFLOP/s" not in user.line("share of time")
        await user.press("right", "right")
        assert "≈GFLOP/s" in user.line("vs torch  roofline")
        await user.press("S", "S")
        assert "shapes↑" in user.screen
        assert "4x64x56x56" in user.line(SMALL)


async def test_filters(dashboard, run):
    async with dashboard(run) as user:
        await user.press("slash", *"SM c", "enter")
        assert user.order(*CASES) == [SMALL]
        assert "1 of 5" in user.line("/SM c")
        assert "Kernels of conv small" in user.screen
        await user.press("slash", "q", "enter", "enter")
        assert "Nothing matches" in user.screen
        await user.press("escape")
        assert user.order(*CASES) == list(CASES)


async def test_groups_and_folds(dashboard, run):
    async with dashboard(run) as user:
        await user.press("tab", "g")
        assert "20.0%" in user.line("copy (2)")
        await user.press("g")
        assert "75.0%" in user.line("conv (2)")
        assert "5.0%" in user.line("pooling (1)")
        await user.press("g", "home", "enter")
        assert "70.0%" in user.line("▸ stem (2)")
        assert "pack_image" not in user.screen
        await user.press("tab", "g")
        assert user.order("model (1)", "conv (4)") == ["model (1)", "conv (4)"]


async def test_the_mouse_selects_and_opens(dashboard, run):
    async with dashboard(run) as user:
        await user.click(MEDIUM)
        assert "Kernels of conv medium" in user.screen
        await user.click("pack_w", times=2)
        assert "576,1,192,64" in user.line("128x64x3x3")


async def test_scrolls_a_long_table(dashboard, save):
    async with dashboard(save([case(f"n{n:03}", 1000 - n) for n in range(200)])) as user:
        await user.press("end")
        assert "▌conv n199" in user.screen
        await user.press("pageup", "pagedown", "up")
        assert "▌conv n198" in user.screen
        await user.press("home")
        assert "▌conv n000" in user.screen


async def test_follows_a_run_and_then_its_replacement(dashboard, save, tmp_path):
    path = tmp_path / "run.swp"
    with ProfileWriter.create(path, ENVIRONMENT) as writer:
        async with dashboard(path) as user:

            async def look():
                await user.app.screen.follow()
                await user.settle()

            assert "No cases yet" in user.screen
            writer.add(case("first"))
            await look()
            writer.add(case("second", 900))
            writer.add(case("first", 400))
            await look()
            assert user.order("conv first", "conv second") == ["conv second", "conv first"]
            assert "400 us" in user.line("▌conv first")
            assert "300 us" in user.line("conv_0123abcd")
            save([case("third")], device="Other CPU")
            await look()
            assert user.order("conv first", "conv third") == ["conv third"]
            assert "Other CPU" in user.screen
            path.unlink()
            await look()
            await look()
            assert len(user.notices) == 1
            assert "conv third" in user.screen


async def test_help_theme_palette_and_quit(dashboard, run):
    async with dashboard(run) as user:
        await user.press("question_mark")
        assert "Go to the next wrong or failed case" in user.screen
        await user.press("escape", "l")
        assert not user.app.current_theme.dark
        await user.press("ctrl+p")
        await user.settle()
        await user.click("Group the rows")
        assert "conv (4)" in user.screen
        await user.pilot.press("q")
    assert user.app.return_code == 0


async def test_no_color_leaves_only_greys(dashboard, run, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with dashboard(run) as user:
        strips = user.app.screen._compositor.render_strips()
        styles = [segment.style for strip in strips for segment in strip if segment.style]
        colours = {c.get_truecolor() for style in styles for c in (style.color, style.bgcolor) if c}
        assert colours and all(red == green == blue for red, green, blue in colours)
        assert "▌tiny net" in user.screen
