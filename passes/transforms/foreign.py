"""Loads and runs passes that are not ours: users' own, and MLIR's."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from stridewise.errors import InvalidValueError, PassError
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import graph_of
from stridewise.passes.kernels.op import verify_kernel_ops
from stridewise.passes.kernels.verifying import InvalidOpError
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.scripts import blaming, import_script, located


class MlirPass(Pass):
    """One of MLIR's passes, spelled as for `iree-opt`: `cse` or `canonicalize{top-down=false}`."""

    def __init__(self, spelling: str, others: Iterable[str] = ()) -> None:
        self.name = spelling.partition("{")[0]
        for self._text in (f"builtin.module({spelling})", f"builtin.module(func.func({spelling}))"):
            with suppress(ValueError):
                PassManager.parse(self._text, ir.Context())
                return
        raise InvalidValueError(
            f"unknown pass {spelling!r}: the passes are {', '.join(others)}, and MLIR's own"
        )

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        PassManager.parse(self._text).run(module)


def plugin_passes(path: Path) -> list[Pass]:
    """Import a plugin file, and return its passes.

    These are its instances of `Pass`, and a new instance of each concrete subclass that it defines
    but does not instantiate.
    """
    with blaming(path):
        script = import_script(path)
        given = [each for each in vars(script).values() if isinstance(each, Pass)]
        found = [
            each if isinstance(each, Pass) else each()
            for each in vars(script).values()
            if isinstance(each, Pass)
            or (
                isinstance(each, type)
                and issubclass(each, Pass)
                and each.__module__ == script.__name__
                and not inspect.isabstract(each)
                and each not in map(type, given)
            )
        ]
    if not found:
        raise InvalidValueError(f"{path} defines no subclass of stridewise.Pass with an apply")
    return found


def apply_foreign(step: Pass, module: ir.Operation, compilation: Compilation) -> None:
    """Run a pass that is not ours, and verify what it leaves.

    Raise `PassError` if it fails, leaves invalid IR, or changes the program's signature.
    """
    before = _graph_type(module)
    try:
        step.apply(module, compilation)
        module.verify()
        verify_kernel_ops(module)
    except (ir.MLIRError, InvalidOpError) as error:
        raise PassError(f"{step.name} left invalid IR: {error}") from None
    except Exception as error:  # It is the user's code, which may raise anything.
        code = getattr(step.apply, "__code__", None)
        reason = located(error, code.co_filename if code else "")
        raise PassError(f"the pass {step.name} failed: {reason}") from error
    if before and (after := _graph_type(module)) and after != before:
        raise PassError(f"{step.name} changed what the program takes or gives: {before} to {after}")
    # An op that a rewrite has replaced would still count as a user, and prevent fusion.
    torch_ir.erase_dead_ops(module)


def _graph_type(module: ir.Operation) -> ir.Attribute | None:
    graph = graph_of(module)
    return graph.attributes["function_type"] if graph else None
