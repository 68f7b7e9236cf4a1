"""Chooses the cases that the check runs on a device, and their order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, Literal, cast

import torch

from stridewise.core.targets import Target
from stridewise.passes.signatures.attention import AttentionSignature
from stridewise.passes.signatures.batch_norm import BatchNormSignature
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.group_norm import GroupNormSignature
from stridewise.passes.signatures.layer_norm import LayerNormSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype
from stridewise.passes.targets.registry import backend_for
from stridewise.runtime_bench.check import convolutions, functions, models, trials
from stridewise.runtime_bench.check.case import CheckCase
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.measure.peers import INDUCTOR
from stridewise.runtime_bench.profiles.results import EAGER
from stridewise.runtime_bench.runtime.precision import has_tf32

# Only the sizes differ from device to device. An emulated one gets those that take it seconds.
Scale = Literal["emulated", "cpu", "gpu"]
_Sizes = dict[Scale, tuple[Any, ...]]

_RANDOM_CONVOLUTIONS, _INT8_CONVOLUTIONS = 60, 6
# Whole models are timed against both.
_PEERS = EAGER, INDUCTOR
_RESNET_50 = 64, (3, 4, 6, 3)
# The arguments of each model's function.
_MODELS: dict[Callable[..., Any], _Sizes] = {
    models.resnet: {
        "emulated": (8, (1,), 2, 16),
        "cpu": (*_RESNET_50, 1, 224),
        "gpu": (*_RESNET_50, 32, 224),
    },
    models.transformer: {
        "emulated": (32, 1, 2, 16),
        "cpu": (384, 2, 2, 128),
        "gpu": (768, 4, 8, 512),
    },
    models.convnext: {"emulated": (16, 1, 1, 32), "cpu": (96, 2, 1, 224), "gpu": (96, 3, 32, 224)},
    models.unet: {"emulated": (8, 1, 1, 8), "cpu": (32, 2, 1, 64), "gpu": (64, 3, 8, 128)},
}
_IMAGES: _Sizes = {"emulated": (2, 16, 6, 10), "cpu": (8, 64, 56, 56), "gpu": (64, 128, 56, 56)}
# M, K and N.
_MATMUL: _Sizes = {"emulated": (72, 64, 40), "cpu": (512, 768, 768), "gpu": (8192, 768, 3072)}
_HEADS: _Sizes = {"emulated": (1, 2, 40, 32), "cpu": (2, 8, 256, 64), "gpu": (8, 16, 1024, 64)}
# The numbers of requests, of tables, of ads and of indices for each.
_REORDER: _Sizes = {"emulated": (3, 4, 5, 6), "cpu": (16, 32, 64, 20), "gpu": (64, 64, 256, 20)}


def cases_for(target: Target, device: Device) -> list[CheckCase]:
    """Return every case. The groups are interleaved, each with its most telling cases first.

    So whatever the budget, the cases that are reached cover all groups.
    """
    scale: Scale = "emulated" if device.is_emulated() else "cpu" if device.threads() else "gpu"
    absent = backend_for(target).absent_types()
    # f16 is first where there are matrix units, since that is what they are used for.
    order = ("float16", "float32") if "float16" in target.matrix_types else ("float32", "float16")
    dtypes = [torch_dtype(name) for name in (*order, "bfloat16") if name not in absent]
    # Each group comes with the number of cases that it gives in one turn.
    groups = [
        (_convolutions(scale, dtypes, has_tf32(target)), 4),
        (_matmuls(scale, dtypes, has_tf32(target)), 1),
        (_quantized(scale), 1),
        (_attention(scale, dtypes), 2),
        (_norms(scale, dtypes), 3),
        (_functions(scale, dtypes), 6),
        (_streams(scale, dtypes[0]) if device.has_streams() else iter(()), 2),
        (_models(scale, dtypes), 1),
        (_dynamic_shapes(scale, dtypes), 1),
        (_random_convolutions(dtypes), 2),
        (_reorders(scale), 1),
        (_training(scale, dtypes), 1),
    ]
    cases: dict[str, CheckCase] = {}
    while turn := [case for group, count in groups for case in itertools.islice(group, count)]:
        for case in turn:
            cases.setdefault(case.name, case)
    return list(cases.values())


def _each_in_every(items: Sequence[Any], dtypes: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair each item with each dtype, so that all items and all dtypes come early."""
    for shift in range(len(dtypes)):
        for at, item in enumerate(items):
            yield item, dtypes[(at + shift) % len(dtypes)]


def _of(group: str, signature: Signature, tf32: bool = False) -> CheckCase:
    return CheckCase(group, signature.name + " TF32" * tf32, signature, tf32=tf32)


def _signature_cases(
    group: str, signatures: Sequence[Any], dtypes: Sequence[torch.dtype], tf32: bool
) -> Iterator[CheckCase]:
    for signature, dtype in _each_in_every(signatures, [*dtypes, *[None] * tf32]):
        yield _of(group, replace(signature, dtype=dtype or torch.float32), tf32=dtype is None)


def _convolutions(scale: Scale, dtypes: Sequence[torch.dtype], tf32: bool) -> Iterator[CheckCase]:
    resize = {"emulated": convolutions.shrunk, "gpu": convolutions.scaled}.get(scale, replace)
    signatures = convolutions.suite()
    # If the time runs out, those that ran are still a fair sample.
    Random(0).shuffle(signatures)
    # First comes a dense 3x3 in channels-last, which is what tensor cores are at their best on.
    signatures.sort(
        key=lambda each: "4x128x28x28 k128" not in each.name or "NHWC fwd" not in each.name
    )
    for case in _signature_cases("convolutions", list(map(resize, signatures)), dtypes, tf32):
        # Speed against cuDNN differs by dtype, so each dtype is a group of its own.
        kind = "TF32" if case.tf32 else _short(cast(ConvSignature, case.source).dtype)
        yield replace(case, group=f"{case.group} in {kind}")


def _matmuls(scale: Scale, dtypes: Sequence[torch.dtype], tf32: bool) -> Iterator[CheckCase]:
    m, k, n = _MATMUL[scale]
    signatures = [
        MatmulSignature((m, k), (k, n), bias=True, other_layout=(1, 0)),
        MatmulSignature((4, m // 8, k - 1), (4, k - 1, n // 4 + 1)),
        MatmulSignature((k, m), (m, n), input_layout=(1, 0)),
    ]
    return _signature_cases("matmuls", signatures, dtypes, tf32)


def _quantized(scale: Scale) -> Iterator[CheckCase]:
    m, k, n = _MATMUL[scale]
    for dtype in torch.int8, torch.float8_e4m3fn:
        yield _of(
            "8-bit products", MatmulSignature((m, k), (k, n), dtype=dtype, other_layout=(1, 0))
        )
    resize = {"emulated": convolutions.shrunk, "gpu": convolutions.scaled}.get(scale, replace)
    forward = [each for each in convolutions.suite() if each.direction == "forward"]
    for number, each in enumerate(Random(0).sample(forward, _INT8_CONVOLUTIONS)):
        own = replace(resize(each), dtype=torch.int8, unsigned_input=number % 2 == 0)
        yield _of("8-bit products", own)


def _attention(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    batch, heads, tokens, head_dim = shape = _HEADS[scale]
    shared = batch, heads // 2, tokens, head_dim
    signatures = [
        AttentionSignature(shape, is_causal=True),
        AttentionSignature(shape, shared, mask_shape=(batch, 1, tokens, tokens)),
        AttentionSignature(shape, is_causal=True, direction="backward"),
    ]
    return _signature_cases("attention", signatures, dtypes, False)


def _norms(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    batch, channels, height, width = shape = _IMAGES[scale]
    signatures = [
        signature
        for direction in ("forward", "backward")
        for signature in (
            LayerNormSignature((batch, height, width * 8), width * 8, direction=direction),
            BatchNormSignature(shape, layout="NHWC", direction=direction),
            GroupNormSignature(shape, channels // 4, direction=direction),
        )
    ]
    return _signature_cases("norms", signatures, dtypes, False)


def _functions(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    pairs = itertools.chain(
        _each_in_every([*functions.ON_ANY_TYPE, *functions.ON_FLOATS], dtypes),
        _each_in_every(functions.ON_ANY_TYPE, [torch.int32, torch.int64]),
    )
    for function, dtype in pairs:
        source = partial(functions.example_of, function, _IMAGES[scale], dtype)
        yield CheckCase("other kernels", f"{function.__name__} {_short(dtype)}", source)


def _reorders(scale: Scale) -> Iterator[CheckCase]:
    batch, tables, ads, length = _REORDER[scale]
    yield _of("reorders", ReorderSignature(batch, tables, ads, length))
    yield _of("reorders", ReorderSignature(batch, tables, ads, None, broadcast=True))
    yield _of("reorders", ReorderSignature(batch, tables, ads, length, dtype="int64"))


def _random_convolutions(dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    random = Random(0)
    for _ in range(_RANDOM_CONVOLUTIONS):
        yield _of("random signatures", convolutions.draw_signature(random, dtypes))


def _model(
    group: str, build: Any, sizes: Sequence[Any], dtype: torch.dtype, label: str = "", **more: Any
) -> CheckCase:
    source = partial(models.example_of, build, sizes, dtype, more.pop("dynamic_axes", ()))
    return CheckCase(group, f"{build.__name__} {_short(dtype)} {label}".strip(), source, **more)


def _models(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    for build, dtype in _each_in_every(list(_MODELS), dtypes):
        yield _model("models", build, _MODELS[build][scale], dtype, peers=_PEERS)


def _dynamic_shapes(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    builds = [(models.transformer, (0, 1)), (models.convnext, (2, 3))]
    for (build, axes), dtype in _each_in_every(builds, dtypes[:2]):
        more = {"dynamic_axes": axes, "trial": trials.at_other_sizes}
        yield _model("dynamic shapes", build, _MODELS[build][scale], dtype, "dynamic", **more)


def _streams(scale: Scale, dtype: torch.dtype) -> Iterator[CheckCase]:
    labelled = {"in a graph": trials.from_a_graph, "on streams": trials.on_several_streams}
    for build in models.resnet, models.transformer:
        for label, trial in labelled.items():
            sizes = _MODELS[build]["cpu" if scale == "gpu" else scale]
            yield _model("streams and graphs", build, sizes, dtype, label, trial=trial)


def _training(scale: Scale, dtypes: Sequence[torch.dtype]) -> Iterator[CheckCase]:
    """Yield training steps. f16 is left out, since it would need loss scaling."""
    wide = [dtype for dtype in dtypes if dtype != torch.float16]
    for build, dtype in _each_in_every([models.resnet, models.transformer], wide):
        sizes = _MODELS[build][scale]
        if build is models.resnet and scale != "emulated":
            # Two stages have every kind of layer, and spare Inductor minutes of compiling.
            sizes = sizes[0], (1, 1), 4 * sizes[2], sizes[3] // 2
        yield _model("training", build, sizes, dtype, "training step", peers=_PEERS, trains=True)


def _short(dtype: torch.dtype) -> str:
    return dtype_name(dtype).short if dtype.is_floating_point else dtype_name(dtype)
