"""After a change of looks: pytest tests/tui/test_snapshots.py --snapshot-update"""

from stridewise.tui.app import Dashboard
from stridewise.tui.open_profile import OpenProfile


def test_overview(snap_compare, run):
    assert snap_compare(Dashboard(OpenProfile(run)), terminal_size=(130, 36))


def test_overview_small_and_light(snap_compare, run):
    assert snap_compare(Dashboard(OpenProfile(run)), press=["l"], terminal_size=(80, 24))


def test_kernel(snap_compare, run):
    assert snap_compare(
        Dashboard(OpenProfile(run)), press=["tab", "enter"], terminal_size=(100, 30)
    )
