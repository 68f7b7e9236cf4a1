"""Tunes a program for the Python API, which logs results where the command prints a table."""

import logging
import warnings

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import StridewiseError
from stridewise.passes.compiler.tuning_cache import stored_tuning
from stridewise.passes.frontend.program import Program
from stridewise.runtime_bench.devices.registry import require_clock
from stridewise.runtime_bench.tuning.discovery import tasks_in
from stridewise.runtime_bench.tuning.tuner import Tuner, check_budget, in_tuning_order

_log = logging.getLogger("stridewise")


def tune_program(
    program: Program,
    target: Target,
    options: Options,
    device: str | None,
    budget: float | None,
    again: bool = True,
) -> None:
    """Tune a program's problems. Unless `again` is set, skip those that have a stored result."""
    require_clock(device, "tuning")
    check_budget(budget)
    tasks = in_tuning_order([tasks_in(program, 1, target, options)], budget)
    tasks = [task for task in tasks if again or not stored_tuning(task.key, target.device_name)]
    for task, outcome in Tuner(device).run(tasks, budget):
        if isinstance(outcome, StridewiseError):
            warnings.warn(f"{task.label} is not tuned: {outcome}", stacklevel=3)
        else:
            _log.info("tuned %s: %.2fx of %d tried", task.label, outcome.speed_up, outcome.tried)
