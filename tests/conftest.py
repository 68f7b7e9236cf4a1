import gc
import os
import sys
from contextlib import suppress
from functools import partial

import pytest

from stridewise.machine import collect_seldom

collect_seldom()
# Tests run side by side, where threads that spin would only take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# It takes seconds, in every new cache folder.
os.environ["STRIDEWISE_PROBE"] = "0"

# The tests of a real GPU need only pytest, for a machine on which nothing can be installed.
with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["STRIDEWISE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For a test that changes what others would find there."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def workers_in_this_process(monkeypatch):
    """Each takes seconds to start, which only the tests of their isolation need to pay."""
    from stridewise import workers
    from stridewise.runtime_bench.devices.simulated.simulated_iree import serve

    in_a_child = workers.Worker.call

    def call(self, function, *args):
        # The mock driver would stay in this process for good.
        return in_a_child(self, function, *args) if function is serve else function(*args)

    monkeypatch.setattr(workers.Worker, "call", call)
    monkeypatch.setattr(
        workers.Pool, "map", lambda self, function, items, **_: map(function, items)
    )


@pytest.fixture
def mock_cuda(monkeypatch):
    from support.streams import pretend_cuda

    return pretend_cuda(partial(monkeypatch.setattr, raising=False))


@pytest.fixture
def vulkan_gives_way(monkeypatch):
    from support.polite_vulkan import Polite, drivers

    monkeypatch.setattr(drivers, "OpenDevice", Polite)


@pytest.fixture(autouse=True)
def vulkan_closes(request):
    """Mesa's software device would take both cores from every later test."""
    if on_vulkan := request.node.get_closest_marker("vulkan"):
        request.getfixturevalue("vulkan_gives_way")
    yield
    if on_vulkan:
        from stridewise.runtime_bench.runtime import reorder_sessions

        reorder_sessions.reorderer.cache_clear()
        if torch_compiler := sys.modules.get("torch._dynamo"):
            torch_compiler.reset()
        gc.collect()


def pytest_collection_finish():
    """Otherwise every full collection walks all that torch has imported, for half a second."""
    gc.freeze()


def pytest_sessionfinish():
    """nanobind would report what stayed frozen as leaks."""
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("vulkan") and not _present("vulkan"):
        if os.environ.get("STRIDEWISE_REQUIRE_VULKAN"):
            pytest.fail("STRIDEWISE_REQUIRE_VULKAN is set, and there is no Vulkan device")
        pytest.skip("no Vulkan device")
    if item.get_closest_marker("gpu") and not _present("auto"):
        pytest.skip("no GPU")


def _present(target):
    from stridewise.runtime_bench.devices.registry import present_gpu

    return present_gpu(target, None)
