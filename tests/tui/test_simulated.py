from dataclasses import replace

from support.made_up import ENVIRONMENT, simulated

from stridewise.tui.commands import Command


async def test_counters_stand_in_place_of_times(dashboard, save):
    async with dashboard(save([simulated()], simulated=True), size=(140, 40)) as user:
        assert "uses 50% of each sector 2-way bank conflicts 9,216 512" in user.line("9,216  ")
        assert "200 wavefronts" in user.screen
        seen = user.screen
        await user.press("enter")
        seen += user.screen
        await user.press("escape", "tab", "enter")
        assert "4.00 KiB asked for, in 256 sectors" in user.screen
        assert not any(word in seen + user.screen for word in ("median", "Histogram", "Roofline"))


def test_a_rerun_keeps_the_device_and_tf32_of_a_profile_from_python():
    environment = replace(ENVIRONMENT, target="cuda:sm_80", options=())
    words = Command.of(replace(simulated(), tf32=True), environment).words()
    assert " ".join(words) == "run --target cuda:sm_80 --device cuda-sim --tf32 conv -n 4"
