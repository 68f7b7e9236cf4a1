"""Traces a module with static shapes by recording the ops that it dispatches.

torch.export gives the same graph, but takes ten times as long: it imports Dynamo and traces twice.
"""

import functools
import inspect
import logging
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._export.utils import _compiling_state_context
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from stridewise.passes.frontend.allowed import (
    NotRecorded,
    OnlyAllowed,
    failing_in_torch,
    without_pointers,
)
from stridewise.passes.frontend.boundary import Traced
from stridewise.passes.frontend.decompositions import decompositions
from stridewise.passes.frontend.fake_tensors import FakeOps, LightFakeTensor, TensorMetadata
from stridewise.passes.frontend.replicas import replica_of
from stridewise.passes.frontend.strided import ON_STORAGE, storage_decompositions
from stridewise.passes.frontend.watching import Watch
from stridewise.passes.transforms.known_ops import why_unknown

aten = torch.ops.aten
_TORCH, _OURS = (str(Path(file).parent) for file in (torch.__file__, __file__))
_log = logging.getLogger("stridewise")


def record(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], watch: Watch
) -> Traced | None:
    """Trace a module, or return None if it needs torch.export.

    That is so for anything unusual, such as a change to a buffer, or an unknown op.
    """
    try:
        return _record(module, args, kwargs, watch)
    except NotRecorded as reason:
        _log.info("%s goes to torch.export: %s", type(module).__name__, reason)
        return None


def _record(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], watch: Watch
) -> Traced:
    # The hooks go on a replica, since other threads may be calling the module.
    module = replica_of(module, lambda tensor: tensor)
    recorder, allowed = _Recorder(module), OnlyAllowed()
    leaves, tree = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
    names = _parameter_names(module, len(args))
    given = [recorder.argument(_name_of(path, names), leaf) for path, leaf in leaves]
    arguments, trees = list(map(recorder.node_of, given)), [tree]

    def call(*flat: Any) -> list[Any]:
        positional, keywords = pytree.tree_unflatten(without_pointers(flat), tree)
        with allowed:
            results, nesting = pytree.tree_flatten(module(*positional, **keywords))
        trees.append(nesting)
        return results

    try:
        with as_when_exporting(), watch.over(module), failing_in_torch(), recorder:
            returned = torch.func.functionalize(call)(*given)
    finally:
        if recorder.bug:
            raise recorder.bug
    if allowed.has_failed or recorder.has_failed:
        raise NotRecorded("it catches the failure of an op")
    results = list(map(recorder.node_of, returned))
    recorder.graph.output([node for node in results if isinstance(node, fx.Node)])
    for node in reversed(recorder.graph.nodes):
        if node.op == "call_function" and not node.users:
            recorder.graph.erase_node(node)
    return Traced(recorder.graph, recorder.frozen, arguments, results, (tree, trees[1]))


@contextmanager
def as_when_exporting() -> Iterator[None]:
    """Set torch's modes and flags as export does, so that libraries skip data-dependent checks."""
    with _compiling_state_context(), torch.inference_mode(False), torch.no_grad():
        yield


def _parameter_names(module: torch.nn.Module, count: int) -> list[str]:
    names: list[str] = []
    with failing_in_torch():
        parameters = inspect.signature(module.forward).parameters
    for each in parameters.values():
        many = each.kind == each.VAR_POSITIONAL
        names += [f"{each.name}_{n}" for n in range(count)] if many else [each.name]
    if len(names) < count:
        raise NotRecorded("it is given too many arguments")
    return names


def _name_of(path: Sequence[Any], positional: Sequence[str]) -> str:
    """Return the name of the argument at a pytree path into `(args, kwargs)`."""
    side, first, *rest = (re.sub(r"\W+", "", str(key)) for key in path)
    return "_".join([positional[int(first)] if side == "0" else first, *rest]).lower()


class _Recorder(TorchDispatchMode):
    """A dispatch mode that decomposes each op, runs it on fake tensors and adds it to a graph."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.frozen = fx.Graph(), dict[fx.Node, torch.Tensor]()
        self._results_of = FakeOps()
        # Failures are remembered here, because the user's code may catch what is raised.
        self.has_failed = False
        self.bug: Exception | None = None
        self._table = decompositions() | storage_decompositions()
        self._table[aten.native_batch_norm.default] = _batch_norm
        for op in aten.upsample_bilinear2d, aten.upsample_nearest2d:
            self._table[op.default] = partial(self._resize, op.vec)
        # The key is the tensor's `id`. Holding the tensor keeps that from being reused.
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        named = (*module.named_parameters(), *module.named_buffers())
        self._names = {id(tensor): name for name, tensor in named}
        self._paths: list[tuple[str, type]] = []
        for path, inner in module.named_modules():
            if isinstance(inner, torch.jit.ScriptModule):
                raise NotRecorded("it holds TorchScript")
            inner.register_forward_pre_hook(
                lambda own, _, path=path: self._paths.append((path, type(own))), prepend=True
            )
            inner.register_forward_hook(lambda *_: self._paths.__delitem__(-1), always_call=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Opt out of torch's Dynamo wrapper, which would import Dynamo at the first op."""
        return False

    def argument(self, name: str, value: Any) -> Any:
        """Add a placeholder for a tensor and return its fake. Other values pass through."""
        if isinstance(value, torch.Tensor):
            self._bind(value := _fake_like(value), self.graph.placeholder(name))
        return value

    def node_of(self, value: Any) -> Any:
        """Return the node that computes a tensor. Other values pass through."""
        return self._nodes[id(self._fake(value))][1] if isinstance(value, torch.Tensor) else value

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> None:
        self._nodes[id(tensor)], node.meta["val"] = (tensor, node), tensor

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the fake for a tensor. One that no op has produced is frozen as a weight."""
        if id(tensor) not in self._nodes:
            node = self.graph.placeholder(self._names.get(id(tensor), "constant").replace(".", "_"))
            self._bind(_fake_like(tensor), node)
            self._nodes[id(tensor)], self.frozen[node] = (tensor, node), tensor
        return self._nodes[id(tensor)][1].meta["val"]  # type: ignore[no-any-return]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(op, args, kwargs or {})
        except NotRecorded:
            self.has_failed = True
            raise
        except Exception as error:
            self.bug = self.bug or error
            raise

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda v: self._fake(v) if isinstance(v, torch.Tensor) else v
        )
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            op = aten.clone.default
        for rewrite in filter(None, (self._table.get(op), op._can_decompose() and op.decompose)):
            with self, failing_in_torch():
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        return self._record_op(op, *args, **kwargs)

    def _resize(self, op: Any, x: torch.Tensor, size: list[int], *rest: Any) -> Any:
        """Record an upsampling as torch.export does: in the overload for sizes or factors."""
        count = int(op is aten.upsample_bilinear2d.vec)
        factors = list(rest[count:])
        if any(factors) and not (len(factors) == 2 and all(factors)):
            raise NotRecorded("a resize has a factor for one axis only")
        args = (x, None, *rest[:count], factors) if any(factors) else (x, size, *rest[:count], None)
        if op in self._table and (gathered := self._table[op](*args)) is not NotImplemented:
            return gathered
        with _pop_mode_temporarily():
            result = self._record_op(op, *args)
        if list(result.shape[2:]) != list(size):
            raise NotRecorded("a resize has sizes that do not follow from its factors")
        return result

    def _record_op(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is aten._assert_tensor_metadata.default:
            return None
        if not _is_known(op):
            raise NotRecorded(f"{op} is not known")
        result = self._results_of(op, args, kwargs)
        node = self.graph.call_function(op, *fx.node.map_aggregate((args, kwargs), self.node_of))
        node.meta = {"val": result, "stack_trace": _callers()}
        node.meta["nn_module_stack"] = dict(enumerate(self._paths))
        if isinstance(result, torch.Tensor):
            self._bind(result, node)
        for number, item in enumerate(result) if isinstance(result, tuple | list) else ():
            if isinstance(item, torch.Tensor):
                self._bind(item, self.graph.call_function(operator.getitem, (node, number)))
        return result


def _fake_like(tensor: torch.Tensor) -> torch.Tensor:
    is_dense = tensor.layout == torch.strided and not torch._is_functional_tensor(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense
    is_plain = is_plain and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or tensor.is_neg() or tensor.is_complex():
        raise NotRecorded("a tensor is not a plain one")
    return LightFakeTensor(TensorMetadata.of(tensor))


def _batch_norm(
    x: torch.Tensor, w: Any, b: Any, mean: Any, variance: Any, training: bool, *numbers: float
) -> Any:
    """Rewrite `native_batch_norm` into the functional op that torch.export would record."""
    if not training:
        return aten._native_batch_norm_legit_no_training(x, w, b, mean, variance, *numbers)
    if mean is not None:
        raise NotRecorded("the module changes a buffer")
    return aten._native_batch_norm_legit.no_stats(x, w, b, training, *numbers)


@functools.cache
def _is_known(op: Any) -> bool:
    """Return whether the fast tracer may record `op`.

    It may not record `as_strided` or its scatter, because the importer finds a strided view's
    storage only in torch's own fake tensors.
    """
    return op not in ON_STORAGE and not why_unknown(str(op).removesuffix(".default"), set())


def _callers() -> str:
    """Return the innermost line of the user's code, or else that of a `forward` in torch."""
    frame, found = sys._getframe(), ""
    while frame.f_back and frame.f_code.co_name != "_record":
        frame = frame.f_back
        file = frame.f_code.co_filename
        is_users = not file.startswith((_TORCH, _OURS, "<"))
        if is_users or (not found and frame.f_code.co_name == "forward"):
            found = f'File "{file}", line {frame.f_lineno},'
            if not file.startswith(_TORCH):
                break
    return found
