"""Chooses what a forward pass saves, and what its backward pass computes again.

torch's min-cut partitioner does the choosing. It knows what Inductor fuses, so we mark for it the
values that cost our kernels little to compute again:

- Masks and other tensors that follow from seeds alone, widened copies, and padded ones.
- What follows elementwise from tensors that are saved anyway, such as a norm's or a GELU's result.
  On a GPU, where a pass over memory costs as much as a GEMM, that is only where no GEMM reads it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from stridewise.dynamo.nodes import aten, is_item, is_view, operands_of, producer_of, tensors_in
from stridewise.dynamo.seeds import merge_seeds
from stridewise.passes.frontend.randomness import draws_seeds
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.random_math import RANDOM_BITS

_CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default
_BATCH_NORM = aten._native_batch_norm_legit_functional.default
_OTHER_NORMS = aten.native_layer_norm.default, aten.native_group_norm.default
_SUMS = aten.add.Tensor, aten.sub.Tensor


def split_joint_graph(joint: fx.GraphModule, inputs: Any, *, on_cpu: bool, **given: Any) -> Any:
    """Return the forward and the backward graph of AOTAutograd's joint one."""
    merge_seeds(joint.graph)
    for norm in [node for node in joint.graph.nodes if node.target in (_BATCH_NORM, *_OTHER_NORMS)]:
        _keep_statistics_wide(norm)
    _Recomputing(joint.graph, on_cpu).mark()
    joint.graph.eliminate_dead_code()
    joint.recompile()
    return min_cut_rematerialization_partition(joint, inputs, **given)


def _keep_statistics_wide(norm: fx.Node) -> None:
    """Run a norm in f32 where torch would round its statistics to bf16, as on the CPU."""
    x, *others = norm.all_input_nodes
    result, mean, *_ = norm.meta["val"]
    if mean.itemsize > 2 or "recompute" in norm.meta:
        return
    with norm.graph.inserting_before(norm):
        for each in x, *(others[:2] if norm.target is not _BATCH_NORM else ()):
            if tensors_in(each) and tensors_in(each)[0].itemsize == 2:
                norm.replace_input_with(each, _call(norm, _CASTS[1], each, torch.float32))
    norm.meta["val"] = values = _value(result, norm.target, norm.args, norm.kwargs)
    for item in list(norm.users):
        old, item.meta["val"] = item.meta["val"], values[item.args[1]]
        users = [each for each in item.users if not item.args[1] or not _is_backward(each)]
        if users and old.dtype != item.meta["val"].dtype:
            with norm.graph.inserting_after(item):
                narrow = _call(item, _CASTS[1], item, old.dtype)
            item.replace_all_uses_with(narrow, users.__contains__)


class _Recomputing:
    def __init__(self, graph: fx.Graph, on_cpu: bool) -> None:
        self._graph, self._on_cpu = graph, on_cpu
        ops = [node for node in graph.nodes if node.op == "call_function"]
        self._backward = list(filter(_is_backward, ops))
        self._read = {_stored(each) for node in self._backward for each in _sources(node)}
        self._drawn, self._free, self._derived = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        self._again: dict[fx.Node, fx.Node] = {}
        for node in (each for each in ops if not _is_backward(each)):
            self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        sources = _sources(node)
        is_light = is_view(node) or _is_elementwise(node) or node.target is RANDOM_BITS
        if "recompute" in node.meta or not sources:
            return
        if is_light and all(each in self._drawn or draws_seeds(each) for each in sources):
            self._drawn.add(node)
        elif _only_grows(node) or (is_view(node) and sources[0] in self._free):
            self._free.add(node)
        elif is_view(node):
            self._derived.update([node] if sources[0] in self._derived else [])
        elif self._is_norm(node) or (is_light and self._follows(node, sources)):
            self._derived.add(node)

    def _is_norm(self, node: fx.Node) -> bool:
        if not is_item(node) or node.args[1] != 0:
            return False
        norm = producer_of(node)
        if norm.target is _BATCH_NORM:
            return bool(norm.args[5]) and len(_statistics(norm)) == 2
        return self._on_cpu and norm.target in _OTHER_NORMS

    def _follows(self, node: fx.Node, sources: list[fx.Node]) -> bool:
        """Return whether an elementwise op's operands of full size are at hand anyway."""
        size = node.meta["val"].numel()
        whole = [s for s in sources if is_surely(s.meta["val"].numel() == size)]
        whole = [_stored(each) for each in whole if each not in self._drawn]
        # Residual sums would chain, through the whole network. A cast weight is worth keeping.
        if (node.target in _SUMS and len(whole) > 1) or all(s.op == "placeholder" for s in whole):
            return False
        return all(each in self._derived or each in self._read for each in whole)

    def mark(self) -> None:
        """Make the backward pass read recomputed values, where there are any to be had."""
        for node in self._backward:
            if _is_elementwise(node):
                _recompute(node)
            takes_derived = self._on_cpu or all(map(_is_elementwise, _computing(node)))
            for source in _sources(node):
                node.replace_input_with(source, self._recomputed(source, takes_derived))

    def _recomputed(self, node: fx.Node, takes_derived: bool) -> fx.Node:
        if node in self._derived and not takes_derived:
            return node
        if not any(node in each for each in (self._drawn, self._free, self._derived)):
            return node
        if node not in self._again:
            self._again[node] = self._copy(node, takes_derived)
        return self._again[node]

    def _copy(self, node: fx.Node, takes_derived: bool) -> fx.Node:
        if is_item(node) and producer_of(node).target is _BATCH_NORM:
            self._recomputed(_sources(producer_of(node))[0], takes_derived=False)
            return _normalized_again(node)
        if is_item(node):
            for each in producer_of(node), *filter(_only_grows, _sources(producer_of(node))):
                _recompute(each)
            return _recompute(node)
        new = {each: self._recomputed(each, takes_derived) for each in node.all_input_nodes}
        if all(old is each for old, each in new.items()):
            return _recompute(node)
        with self._graph.inserting_before(max(node, *new.values()).next):
            return _recompute(self._graph.node_copy(node, new.__getitem__))


def _normalized_again(result: fx.Node) -> fx.Node:
    """Return a batch norm's result from its statistics, without updating the running ones again."""
    norm, graph = producer_of(result), result.graph
    (x, weight, bias), (mean, rstd) = norm.args[:3], _statistics(norm)
    rank = result.meta["val"].dim()

    def call(op: Any, *args: Any) -> fx.Node:
        return _recompute(_call(result, op, *args))

    def by_channel(node: Any) -> fx.Node:
        return call(aten.view.default, node, [-1, *[1] * (rank - 2)])

    with graph.inserting_before(max(norm.users).next):
        scale = rstd if weight is None else call(aten.mul.Tensor, rstd, weight)
        y = call(aten.mul.Tensor, call(aten.sub.Tensor, x, by_channel(mean)), by_channel(scale))
        y = y if bias is None else call(aten.add.Tensor, y, by_channel(bias))
        return call(_CASTS[1], y, result.meta["val"].dtype)


def _call(like: fx.Node, op: Any, *args: Any) -> fx.Node:
    """Add a node at the graph's insertion point, with the source line of `like`."""
    node = like.graph.call_function(op, args)
    node.meta = like.meta | {"val": _value(tensors_in(like)[0], op, args, {})}
    return node


def _value(fake: Any, op: Any, args: Any, kwargs: Any) -> Any:
    with fake.fake_mode:
        return op(*fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _statistics(norm: fx.Node) -> list[fx.Node]:
    items = {user.args[1]: user for user in norm.users}
    return [items[number] for number in (1, 2) if number in items]


def _recompute(node: fx.Node) -> fx.Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return node


def _sources(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if tensors_in(each)]


def _stored(node: fx.Node) -> fx.Node:
    """Return the tensor that this one is a view, or a widened or padded copy, of."""
    return _stored(_sources(node)[0]) if is_view(node) or _only_grows(node) else node


def _computing(node: fx.Node) -> Iterator[fx.Node]:
    """Yield this op, or if it is a view, the ops that read it."""
    if is_view(node) or _only_grows(node):
        yield from (each for user in node.users for each in _computing(user))
    else:
        yield node


def _is_elementwise(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.nondeterministic_seeded not in tags
    return node.target in _CASTS or (torch.Tag.pointwise in tags and is_pure)


def _only_grows(node: fx.Node) -> bool:
    if node.target not in _CASTS:
        return node.target is aten.constant_pad_nd.default
    (narrow,), (wide,) = operands_of(node), tensors_in(node)
    return narrow.itemsize < wide.itemsize and narrow.device == wide.device
