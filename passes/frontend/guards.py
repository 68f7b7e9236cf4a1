"""Collects the guards that tracing puts on dynamic sizes, and finds those that are harmless."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from stridewise.passes.frontend.symbolic import shape_env_of

_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parent
# These files build and decide every symbolic condition, so their frames do not show who asked.
_DECIDING = tuple(map(str, (_TORCH / "fx" / "experimental", _TORCH / "__init__.py", __file__)))
_CONV_LAYOUT = "_select_conv_backend", "_conv_determine_backend_memory_format"
_KEEP_A_LAYOUT = re.compile(r"adaptive_avg_pool|(group|instance|batch)_norm")


def guards_of(shape_env: Any) -> list[Any]:
    """Return the guards and runtime assertions of a `ShapeEnv`, with conjunctions split up."""
    asserted = (each for group in shape_env.deferred_runtime_asserts.values() for each in group)
    whole = (guard.expr for guard in (*shape_env.guards, *asserted))
    conjuncts = (each.args if each.func.__name__ == "And" else [each] for each in whole)
    return [part for parts in conjuncts for part in parts]


def is_layout_guard(guard: Any) -> bool:
    """Return whether a guard is `size != 0` or `size != 1`, by which torch tells layouts apart."""
    return getattr(guard, "rel_op", "") == "!=" and not {0, 1}.isdisjoint(guard.args)


@contextmanager
def tracing_any_size(denies_one: bool = False) -> Iterator[set[Any]]:
    """Make tracing inside the block treat a size of 1 like any other.

    Otherwise torch assumes that each size is 2 or more, and specializes one whose example is 1. The
    yielded set is complete after the block. It holds the harmless guards: those that exclude a size
    of 1 only because torch itself asked, and that change no value. With `denies_one`, torch gets
    that same answer where the example's size is 1.
    """
    from torch.fx.experimental import _config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    harmless, asked, evaluate = set[Any](), set[Any](), ShapeEnv.evaluate_expr

    def noting(env: ShapeEnv, condition: Any, *args: Any, **kwargs: Any) -> Any:
        relation = getattr(condition, "rel_op", "")
        if denies_one and _is_one_by_chance(env, condition) and not _is_asked_by_the_model():
            return relation == "!="
        is_of_layout = relation in ("<", ">", "<=", ">=") and _is_asked_for_a_layout()
        with env.suppress_guards() if is_of_layout else nullcontext():
            result = evaluate(env, condition, *args, **kwargs)
        if relation in ("==", "!="):
            guard = condition if result else ~condition
            if is_layout_guard(guard):
                (asked if _is_asked_by_the_model() else harmless).add(guard)
        return result

    oblivious = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    layouts: dict[str, Any] = {
        name: partial(_at_the_example, getattr(torch._C, name)) for name in _CONV_LAYOUT
    }
    with (
        oblivious,
        mock.patch.object(ShapeEnv, "evaluate_expr", noting),
        mock.patch.multiple(torch._C, **layouts),
    ):
        yield harmless
    harmless -= asked


def _is_one_by_chance(env: Any, condition: Any) -> bool:
    """Return whether the condition's sides are equal only since a size is 1 in the example."""
    if getattr(condition, "rel_op", "") not in ("==", "!="):
        return False
    apart = condition.lhs - condition.rhs
    ones = [each for each in apart.free_symbols if env.backed_var_to_val.get(each) == 1]
    at_one, at_two = (apart.xreplace(dict.fromkeys(ones, size)) for size in (1, 2))
    return at_one == 0 and at_two != 0 and env._maybe_evaluate_static(condition) is None


def _at_the_example(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that picks a memory format, without adding guards.

    Telling channels-last from the rest would rule out sizes of 1, and changes no value.
    """
    env = shape_env_of(args)
    with env.suppress_guards() if env else nullcontext():
        return function(*args, **kwargs)


def _asking_frame() -> Any:
    """Return the stack frame that asked for the symbolic condition that is being evaluated."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name == "deciding" or (
        frame.f_code.co_filename.startswith(_DECIDING) and "__torch_" not in frame.f_code.co_name
    ):
        frame = frame.f_back
    return frame


def _is_asked_for_a_layout() -> bool:
    """Return whether the condition comes from an op whose C++ compares sizes to pick a layout.

    Such an op does so only to tell channels-last from the rest.
    """
    names = _asking_frame().f_locals
    op = names.get("kernel", names.get("self"))
    return isinstance(op, torch._ops.OpOverload) and bool(_KEEP_A_LAYOUT.match(op.__name__))


def is_asked_by_a_library() -> bool:
    """Return whether the condition comes from torch's code or ours, and not from the model's."""
    return bool(_asking_frame().f_code.co_filename.startswith((str(_TORCH), str(_OURS))))


def _is_asked_by_the_model() -> bool:
    """Return whether the condition comes from the model's own code, or from its `squeeze`.

    `squeeze` counts because its result has another shape at a size of 1.
    """
    frame = _asking_frame()
    is_dispatching = frame.f_code.co_name == "__torch_function__"
    if not (is_dispatching or frame.f_code.co_filename.startswith(str(_TORCH))):
        return True
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    return bool(frame) and getattr(frame.f_locals.get("func"), "__name__", "").startswith("squeeze")
