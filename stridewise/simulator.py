"""Runs a PTX kernel on the host, checks it and counts its events. See docs/simulator.md."""

from stridewise.runtime_bench.simulator.counters import Counters
from stridewise.runtime_bench.simulator.launch import launch

__all__ = ["Counters", "launch"]
