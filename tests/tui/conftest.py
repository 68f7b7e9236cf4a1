"""Made-up profiles, and a user who looks only at the screen."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from support import made_up
from support.made_up import CEILINGS, ENVIRONMENT, case, failed, kernel

from stridewise.core.artifact import Listing, Stage
from stridewise.core.dtypes import F32
from stridewise.core.spec import TensorSpec
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode, Timing
from stridewise.tui.app import Dashboard
from stridewise.tui.open_profile import OpenProfile

_IR = "func.func @main(%x: tensor<4xf32>) {\n  %0 = tensor.pad %x\n  return %0\n}"
_ASSEMBLY = [
    "stem:",
    *["\tnop"] * 80,
    "\tvfmadd231ps %ymm0, %ymm1",
    *["\tnop"] * 80,
    "\tvfmadd132ps",
]
CODE = CaseCode(
    (
        Stage("input", _IR),
        Stage("normalize-convs", _IR),
        Stage("fold-pad", _IR.replace("tensor.pad", "stridewise.conv")),
    ),
    {"conv_7x7_0123abcd": Listing(_IR, "\n".join(_ASSEMBLY))},
)


EXTRAS = {"ceilings": {CEILINGS.device: CEILINGS}}


def _model():
    stem = kernel(
        "conv_7x7_0123abcd",
        500,
        module="stem.conv",
        source="net.py:12",
        schedule="direct tile(k=24,w=4)",
        flops=60_000_000,
        bytes=2_000_000,
        operands=(TensorSpec("image", (4, 3, 32, 32), F32, (0, 2, 3, 1)),),
        resources={"registers": 96, "shared_bytes": 16384},
    )
    samples = tuple(480.0 + n * n % 41 for n in range(40))
    kernels = (
        kernel("pack_image_89abcdef", 200, "copy", module="stem.conv", bytes=900_000),
        replace(stem, timing=Timing((samples,)), roof=CEILINGS.roof_of(stem.dispatch)),
        kernel("conv_3x3_4567abcd", 250, module="layer1.0.conv1", schedule="winograd", tuned=True),
        kernel("main_dispatch_3_pooling_4x64_f32", 50, module="pool"),
        kernel("fill_00000000", None, "copy"),
    )
    memory = {"arena_bytes": 2**20, "intermediate_bytes": 2**22}
    return case("net", 1100, 2200, name="tiny net", op="model", kernels=kernels, **memory)


CASES = (
    case("small", 10, 5, count=30),
    case("medium", 200, None),
    _model(),
    failed("crashed"),
    case("off", status="wrong", reason="relative error 3e-1"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture(autouse=True)
def in_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def save(tmp_path):
    def save(cases, name="run.swp", code=None, **environment):
        Profile(replace(ENVIRONMENT, **environment), cases, code or {}, extras=EXTRAS).save(
            tmp_path / name
        )
        return tmp_path / name

    return save


@pytest.fixture
def run(save):
    return save(CASES, code={"net": CODE})


@pytest.fixture
def baseline(save):
    net = replace(CASES[2], kernels=CASES[2].kernels[1:])
    cases = [case("small", 20, 5), net, case("crashed"), case("gone"), case("medium", 100, None)]
    return save(cases, "old.swp", versions={**made_up.ENVIRONMENT.versions, "iree": "3.13.0"})


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def settle(self):
        await self.pilot.pause()
        workers = [worker for worker in self.app.workers if worker.group in ("default", "compare")]
        await asyncio.gather(*(worker.wait() for worker in workers), return_exceptions=True)
        await self.pilot.pause()
        # The footer is drawn anew when other keys apply.
        while any(not any(key.size for key in f.children) for f in self.app.screen.query("Footer")):
            await self.pilot.pause()

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def notices(self):
        return [notice.message for notice in self.app._notifications]

    def line(self, text):
        """The first line that holds `text`, with single spaces."""
        lines = [" ".join(line.split()) for line in self.screen.splitlines() if text in line]
        assert lines, self.screen
        return lines[0]

    def order(self, *names):
        """Those of the names that start a row, from the top down."""
        rows = [line.lstrip("│▌ ▾▸") for line in self.screen.splitlines()]
        return [name for row in rows for name in names if row.startswith(name)]

    async def click(self, text, times=1):
        y, line = next(pair for pair in enumerate(self.screen.splitlines()) if text in pair[1])
        await self.pilot.click(offset=(line.index(text), y), times=times)
        await self.settle()


@pytest.fixture
def dashboard(tmp_path):
    @asynccontextmanager
    async def dashboard(*paths, size=(120, 30)):
        app = Dashboard(*map(OpenProfile, paths), folder=tmp_path)
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(pilot)
            await user.settle()
            yield user

    return dashboard
