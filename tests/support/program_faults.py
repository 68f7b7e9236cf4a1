"""Holds drawn programs against eager, through `sw.compile` and `torch.compile`."""

import warnings
from collections import Counter

import torch
from torch.export import Dim

import stridewise as sw
from stridewise.errors import FallbackWarning
from support.programs import draw_program


class Fault(Exception):
    pass


def outcomes_by_seed(device, seeds):
    """Return the faults by seed, and counts of what else became of the programs."""
    faults, counts = {}, Counter()
    for seed in seeds:
        drawn = draw_program(seed)
        for name, way in ("sw.compile", _ahead_of_time), ("torch.compile", _just_in_time):
            try:
                with warnings.catch_warnings(), torch.no_grad():
                    warnings.simplefilter("ignore")
                    counts[name, way(drawn, device)] += 1
            except Exception as error:
                body = drawn.source.rpartition("y = x * 2\n")[2]
                faults[seed] = f"{name}: {type(error).__name__}: {str(error)[:300]}\n{body}"
    return faults, counts


def _ahead_of_time(drawn, device):
    (model, scope), (twin, twins_scope) = drawn.instance(), drawn.instance()
    example, kernel = _copies(drawn.example), None
    shapes = [dict.fromkeys(drawn.changing, Dim.AUTO)] * 2 if drawn.changing else None
    source = (lambda x, m: model(x, m)) if drawn.is_wrapped else model
    try:
        kernel = sw.compile(source, example, device=device, dynamic_shapes=shapes)
    except sw.CompileError as error:
        if "torch.export cannot trace" not in str(error):
            raise
    except sw.UnsupportedError:
        pass
    _require_same((_state(model, scope), example), (_state(twin, twins_scope), drawn.example))
    outcome = "right" if kernel else "refused"
    for args in drawn.calls:
        expected = twin(*(changed := _copies(args)))
        _require_same(model(*_copies(args)), expected, "eager after the compile")
        try:
            if kernel:
                _require_same((kernel(*(given := _copies(args))), given), (expected, changed))
        except sw.InvalidValueError:
            if args[0].shape == example[0].shape:
                raise
            outcome = "right, with a size refused"
            # A call that is refused leaves the kernel's state behind eager's.
            kernel = None if kernel.artifact.manifest.interface.state else kernel
    return outcome


def _just_in_time(drawn, device):
    try:
        return _against_eager(drawn, backend="stridewise", options={"device": device})
    except Exception:
        try:
            _against_eager(drawn, backend="aot_eager")
        except Exception:
            return "wrong under aot_eager too"
        raise


def _against_eager(drawn, **settings):
    torch.compiler.reset()
    (model, scope), (twin, twins_scope) = drawn.instance(), drawn.instance()
    compiled = torch.compile(model, dynamic=bool(drawn.changing), **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        for args in drawn.example, *drawn.calls:
            ours, theirs = _copies(args), _copies(args)
            _require_same((compiled(*ours), ours), (twin(*theirs), theirs))
    _require_same(_state(model, scope), _state(twin, twins_scope), "the model's state")
    for warning in caught:
        # AOTAutograd cannot give a backend a graph that assigns to `.data`.
        if "stridewise failed" in (text := str(warning.message)) and "set_ on a graph" not in text:
            raise Fault(warning.message)
    return "right"


def _copies(args):
    return tuple(each.clone() for each in args)


def _state(model, scope):
    own = {name: value for name, value in vars(model).items() if name[0] != "_"}
    own |= {"helper": vars(model.helper), "shared": type(model).shared, "cache": scope["CACHE"]}
    return own, dict(model.state_dict()), scope["cached_range"](4)


def _require_same(found, expected, subject="a result or an argument"):
    try:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    except (AssertionError, TypeError, RuntimeError) as error:
        raise Fault(f"{subject} differs: {' '.join(str(error).split())}") from None
