"""torch's own samples of its ops and modules, through the torch.compile backend, against eager.

The samples of an op are traced as one graph, since a compile costs far more than a kernel. That
graph then runs again on extreme values, and with an index out of range.
"""

import functools
import itertools
import logging
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.dynamo import segments
from stridewise.dynamo.settings import BackendSettings
from stridewise.dynamo.specializing import SpecializingGraph
from stridewise.passes.frontend.decompositions import decompositions

GRADIENT = "gradient"
KINDS = ("float32", "float16", "bfloat16", "int64", "uint8", "bool", GRADIENT)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
EXTREMES = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2.5,
    -3,
    1e-3,
    20,
    -100,
    501,
    -4988429.2,
    1e20,
    math.inf,
    -math.inf,
    math.nan,
]
LARGEST_SAMPLE = 20_000
# These leave their elements undefined.
UNINITIALIZED = ("empty", "new_empty", "resize")
# A float beyond an integer type's range converts to anything.
TO_INTEGERS = ("byte", "char", "short", "int", "long")
# torch rewrites these samples before any backend sees them, into what its own kernels do not give.
REWRITTEN_BY_TORCH = {
    "bilinear": lambda x: x.dtype == torch.uint8,
}


@dataclass
class Sample:
    kind: str
    call: Callable
    leaves: list
    has_extremes: bool = False

    @functools.cached_property
    def tensors(self):
        return [leaf.detach() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        if self.kind != GRADIENT:
            return tensors_of(self.call(leaves))
        sources = []
        for place, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                sources.append(leaves[place].detach().requires_grad_())
                leaves[place] = sources[-1]
        with torch.enable_grad():
            results = [each for each in tensors_of(self.call(leaves)) if each.requires_grad]
            weights = [
                (torch.arange(r.numel()) % 5 - 1.5).to(r.dtype).view(r.shape) for r in results
            ]
            found = torch.autograd.grad(results, sources, weights, allow_unused=True)
        return [each.detach() for each in tensors_of(found)]

    def __str__(self):
        shown = (
            f"{list(v.shape)}" if isinstance(v, torch.Tensor) else repr(v) for v in self.leaves
        )
        return f"{self.kind} ({', '.join(shown)})"


@dataclass
class Outcome:
    # For each kind that has samples, whether all of them compiled with nothing left to torch.
    compiled: dict = field(default_factory=dict)
    in_torch: set = field(default_factory=set)
    faults: list = field(default_factory=list)
    runs: int = 0


def tensors_of(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@functools.cache
def subjects():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    return {op.full_name: op for op in op_db} | {f"module {each.name}": each for each in module_db}


def check(name, seed=0, count=2, kinds=KINDS, target="cpu", device=None):
    """`count` samples of each kind, and twice as many in f32."""
    # It would print each error input that torch refuses.
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    outcome, samples, subject = Outcome(), [], subjects()[name]
    with warnings.catch_warnings(action="ignore"):
        for kind in kinds:
            torch.manual_seed(seed)
            found = list(itertools.islice(_samples(name, subject, kind), 200))
            for ending, applies in REWRITTEN_BY_TORCH.items():
                found = [s for s in found if not (name.endswith(ending) and applies(s.tensors[0]))]
            random.Random(f"{seed} {name} {kind}").shuffle(found)
            samples += itertools.islice(
                filter(_runs_in_eager, found), count * (1 + (kind == "float32"))
            )
        settings = BackendSettings(target=target, device=device)
        if samples and not _check_together(name, samples, settings, outcome):
            traceable = list(filter(_is_traceable, samples))
            if not (
                len(traceable) < len(samples)
                and _check_together(name, traceable, settings, outcome)
            ):
                traceable = [
                    each for each in traceable if _check_together(name, [each], settings, outcome)
                ]
            outcome.compiled |= {each.kind: False for each in samples if each not in traceable}
        _check_errors(subject, settings, outcome)
    return outcome


def _samples(name, subject, kind):
    dtype, gradient = getattr(torch, "float32" if kind == GRADIENT else kind), kind == GRADIENT
    if name.startswith("module"):
        for training in (False, True) if dtype.is_floating_point else ():
            for each in subject.module_inputs_func(subject, "cpu", dtype, gradient, training):
                yield from _module_sample(subject, each, kind, dtype, training)
    elif dtype in subject.supported_dtypes("cpu") and (subject.supports_autograd or not gradient):
        elementwise = "Ufunc" in type(subject).__name__
        extreme = (
            elementwise or "Reduction" in type(subject).__name__ or name.split(".")[0] in ORDERING
        )
        extreme = extreme and not gradient and name not in TO_INTEGERS
        for each in subject.sample_inputs("cpu", dtype, requires_grad=gradient):
            yield _op_sample(subject, each, kind, extreme)


ORDERING = {"amax", "amin", "aminmax", "argsort", "clamp", "cumprod", "cumsum", "log_softmax"}
ORDERING |= {"logsumexp", "max", "min", "msort", "softmax", "sort", "topk"}


def _op_sample(op, given, kind, has_extremes=False):
    leaves, tree = pytree.tree_flatten(((given.input, *given.args), given.kwargs))

    def call(own):
        args, kwargs = pytree.tree_unflatten(own, tree)
        if op.name in ("sort", "argsort") and len(args) == 1:
            kwargs = {**kwargs, "stable": True}
        # Which of equal elements topk takes is not defined.
        return (
            op(*args, **kwargs)[0]
            if op.name == "topk" and not args[0].is_floating_point()
            else op(*args, **kwargs)
        )

    return Sample(kind, call, leaves, has_extremes and (op.name != "topk" or kind == "int64"))


def _module_sample(subject, given, kind, dtype, training):
    if given.forward_input is None or "Lazy" in subject.name:
        return
    built = given.constructor_input
    module = subject.module_cls(*built.args, **built.kwargs).to(dtype).train(training)
    state = dict(module.named_parameters()), dict(module.named_buffers())
    leaves, tree = pytree.tree_flatten(
        (*state, given.forward_input.args, given.forward_input.kwargs)
    )

    def call(own):
        parameters, buffers, args, kwargs = pytree.tree_unflatten(own, tree)
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        return torch.func.functional_call(module, (parameters, buffers), args, kwargs), buffers

    yield Sample(kind, call, leaves)


def _eager(sample, tensors):
    torch.manual_seed(0)
    return sample(
        [
            tensor.clone() if tensor.is_contiguous() and not tensor.storage_offset() else tensor
            for tensor in tensors
        ]
    )


def _runs_in_eager(sample):
    """It also has to leave its arguments alone, and draw no random numbers."""
    if any(t.layout != torch.strided or t.numel() > LARGEST_SAMPLE for t in sample.tensors):
        return False
    try:
        copies, state = [tensor.clone() for tensor in sample.tensors], torch.get_rng_state()
        # torch's samples of random ops seed the generator, and then put it back.
        with mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
            results = sample(copies)
    except Exception:
        return False
    pure = torch.equal(state, torch.get_rng_state()) and not any(t._version for t in copies)
    return pure and bool(results) and all(t.layout == torch.strided for t in results)


def _is_traceable(sample):
    """Where it is not, torch.compile breaks the graph and runs the op in eager."""
    tensors = sample.tensors
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            sample([mode.from_tensor(tensor) for tensor in tensors])
    except Exception:
        return False
    return True


def _traced(samples, settings, outcome):
    """Returns a function of each sample's tensors, or None if torch itself cannot trace them."""
    graphs, left = [], []

    def backend(graph, _):
        graphs.append(SpecializingGraph("samples", graph, settings, torch.float32))
        return graphs[-1]

    function = aot_function(
        lambda given: [sample(own) for sample, own in zip(samples, given)],
        backend,
        decompositions=decompositions(),
    )
    with (
        mock.patch.object(segments, "report", lambda node, reason, _: left.append((node, reason))),
        torch.no_grad(),
    ):
        try:
            results = function([sample.tensors for sample in samples])
        except Exception:
            if not graphs:
                return None
            raise
    outcome.in_torch |= {f"{node.target}: {reason.splitlines()[0][:200]}" for node, reason in left}
    for sample, tainted in zip(samples, _reached(samples, [node for node, _ in left], results)):
        outcome.compiled[sample.kind] = outcome.compiled.get(sample.kind, True) and not tainted
    return torch.no_grad()(function)


def _reached(samples, nodes, results):
    """For each sample, whether a result of its depends on one of these nodes."""
    if not nodes:
        return [False] * len(samples)
    tainted = set(nodes)
    for node in nodes[0].graph.nodes:
        if not tainted.isdisjoint(node.all_input_nodes):
            tainted.add(node)
    outputs = iter(nodes[0].graph.output_node().args[0])
    return [not tainted.isdisjoint([next(outputs, None) for _ in own]) for own in results]


def _check_together(name, samples, settings, outcome):
    try:
        if not (function := _traced(samples, settings, outcome)):
            return False
        generator = random.Random(name)
        for attempt in range(4 if any(sample.has_extremes for sample in samples) else 1):
            given = [_with_extremes(s, generator) if attempt else s.tensors for s in samples]
            for sample, tensors, results in zip(samples, given, function(given)):
                outcome.runs += 1
                if not name.startswith(UNINITIALIZED) and (
                    fault := _fault(sample, tensors, results)
                ):
                    outcome.faults.append(f"{sample}{' on extremes' * bool(attempt)}: {fault}")
        _check_refusals(samples, function, outcome)
    except Exception as error:
        outcome.faults.append(f"{type(error).__name__}: {str(error)[:300]}")
    return True


def _like(tensor, values):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
        values.view(tensor.shape)
    )


def _can_change(tensor):
    return tensor.numel() and 0 not in tensor.stride() and not tensor.storage_offset()


def _with_extremes(sample, generator):
    def extreme(tensor):
        if not (sample.has_extremes and _can_change(tensor)) or tensor.dtype == torch.bool:
            return tensor
        if tensor.is_floating_point():
            choices = EXTREMES
        else:
            limits = torch.iinfo(tensor.dtype)
            choices = [
                n
                for n in (
                    1,
                    -1,
                    2,
                    -7,
                    63,
                    128,
                    200,
                    1700000001,
                    2**53 + 1,
                    limits.min + 1,
                    limits.max,
                )
                if limits.min <= n <= limits.max
            ]
        values = [
            generator.choice([v, generator.choice(choices)]) for v in tensor.flatten().tolist()
        ]
        return _like(
            tensor,
            torch.tensor(
                values, dtype=torch.float64 if tensor.is_floating_point() else tensor.dtype
            ),
        )

    changed = Sample(sample.kind, sample.call, list(sample.leaves))
    changed.tensors = list(map(extreme, sample.tensors))
    return changed.tensors if _runs_in_eager(changed) else sample.tensors


def _check_refusals(samples, function, outcome):
    """Where eager raises for an integer that is too large, negative or zero, so must we."""
    for at, sample in enumerate(samples):
        for place, number in itertools.product(range(len(sample.tensors)), (10**6, -1, 0)):
            if (
                (tensor := sample.tensors[place]).dtype != torch.int64
                or not _can_change(tensor)
                or sample.kind == GRADIENT
            ):
                continue
            given = [list(each.tensors) for each in samples]
            given[at][place] = _like(tensor, torch.full(tensor.shape, number))
            try:
                _eager(sample, given[at])
            except (IndexError, RuntimeError) as error:
                if any(word in str(error).lower() for word in ("out of", "zerodivision")):
                    outcome.runs += 1
                    try:
                        function(given)
                    except (IndexError, RuntimeError):
                        continue
                    outcome.faults.append(
                        f"{sample} with {number} in tensor {place}: nothing raised: {error}"
                    )


def _check_errors(subject, settings, outcome):
    """torch refuses most of its error inputs while it traces. The rest reach us."""
    for each in subject.error_inputs("cpu") if getattr(subject, "error_inputs_func", None) else ():
        sample = _op_sample(subject, each.sample_input, "error")
        if "out" in each.sample_input.kwargs or not any(
            word in str(each.error_regex).lower() for word in ("out of", "zerodivision")
        ):
            continue
        try:
            if _is_traceable(sample) and _traced([sample], settings, Outcome()):
                outcome.faults.append(f"{sample}: nothing raised: {each.error_regex}")
        except (each.error_type, sw.StridewiseError):
            outcome.runs += 1


def _fault(sample, tensors, results):
    """Each element has to be near eager's, or near what eager gives in float64.

    Where a sample is so ill-conditioned that those two differ, we may be 4 times as far off.
    """
    expected = _eager(sample, tensors)
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{ours.dtype} {list(ours.shape)} for {theirs.dtype} {list(theirs.shape)}"
        if not (right := _is_near(ours, theirs, sample)).all():
            try:
                wide = _eager(
                    sample, [t.double() if t.is_floating_point() else t for t in tensors]
                )[number]
                right |= _is_near(ours, wide.to(ours.dtype), sample)
                if ours.is_floating_point() and not sample.has_extremes:
                    right |= (ours - wide).abs() <= 4 * (theirs - wide).abs().nan_to_num(0, 0).max()
            except Exception:
                pass
        if not right.all():
            at = int((~right).flatten().nonzero()[0])
            given = [
                t.expand(ours.shape).flatten()[at].item() for t in tensors if t.shape == ours.shape
            ]
            found, wanted = (each.flatten()[at].item() for each in (ours, theirs))
            return f"result {number} has {found} for {wanted} at {at}, from {given}"
    return None


def _is_near(ours, theirs, sample):
    if ours.is_complex():
        return torch.isclose(ours, theirs, 1e-4, 1e-4, equal_nan=True)
    if not ours.is_floating_point() or not ours.numel():
        return ours == theirs
    # The narrowest type on the way sets the error. Sums that cancel keep that of their terms.
    kinds = [ours.dtype, *(t.dtype for t in sample.tensors if t.is_floating_point()), torch.float32]
    tolerance, sizes = (
        max(TOLERANCES.get(kind, 0) for kind in kinds),
        theirs.double().abs().nan_to_num(0, 0, 0),
    )
    typical = max(float(sizes.clamp_max(1e3).square().mean().sqrt()) * (not sample.has_extremes), 1)
    return torch.isclose(
        ours.double(), theirs.double(), tolerance, tolerance * typical, equal_nan=True
    )
