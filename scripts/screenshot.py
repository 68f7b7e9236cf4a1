"""Draws docs/dashboard.svg from the bundled sample.

python scripts/screenshot.py
"""

import asyncio
import os
from pathlib import Path

from stridewise.tui.app import Dashboard
from stridewise.tui.open_profile import SAMPLE, OpenProfile

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "dashboard.svg"


async def main() -> None:
    os.environ.pop("NO_COLOR", None)
    dashboard = Dashboard(OpenProfile(SAMPLE))
    async with dashboard.run_test(size=(140, 28)) as pilot:
        await pilot.pause()
        dashboard.screen.cases.table.seek(lambda case: case.op == "step")
        await pilot.pause()
        await pilot.press("m")
        await pilot.pause(0.5)
        picture = dashboard.export_screenshot(title="stridewise tui")
        # Some viewers would otherwise drop the spaces that align the columns.
        PICTURE.write_text(picture.replace("<svg ", '<svg xml:space="preserve" ', 1), "utf-8")


if __name__ == "__main__":
    asyncio.run(main())
