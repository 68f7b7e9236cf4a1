"""Random attention signatures, with masks as models make them, against float64."""

import math
from random import Random

import torch

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify
from support.several import Several

LENGTHS = (1, 9, 16, 49, 64, 70, 128, 136, 200, 264, 300)
DEPTHS = (5, 16, 24, 32, 64, 64, 80, 128)
DTYPES = ("float16", "bfloat16", "float16", "float32")


def draw_attention(random, dtypes=DTYPES, lengths=LENGTHS, depths=DEPTHS):
    batch, shared, group = random.choice([1, 2]), random.choice([1, 2]), random.choice([1, 1, 2])
    queries, keys = random.choice(lengths), random.choice(lengths)
    depth = random.choice(depths)
    scores = (batch, shared * group, queries, keys)
    kind = random.choice(["plain", "causal", "masked", "masked"])
    mask = [n if random.random() < chance else 1 for n, chance in zip(scores, (0.5, 0.3, 0.7, 1))]
    return sw.AttentionSignature(
        (*scores[:3], depth),
        (batch, shared, keys, depth),
        (batch, shared, keys, random.choice([depth, depth, depth, 16, min(72, max(depths))])),
        mask_shape=mask if kind == "masked" else None,
        is_causal=kind == "causal",
        scale=random.choice([None, None, None, 0.3, -0.2]),
        dtype=random.choice(dtypes),
        layout=random.choice(["BHSD", "BSHD"]),
        direction=random.choice(["forward", "backward"]),
    )


def draw_mask(random, like):
    """Causal, a window, padding, noise or a bias. It hides by -inf or by the lowest float."""
    queries, keys = (torch.arange(size) for size in like.shape[-2:])
    ahead = keys - queries[:, None] * len(keys) // len(queries)
    lengths = torch.randint(len(keys) + 1, (*like.shape[:2], 1, 1))
    is_seen = random.choice(
        [
            ahead <= 0,
            ahead.abs() < 40,
            keys < lengths,
            keys >= lengths,
            torch.rand(like.shape) < 0.7,
        ]
    )
    lowest = torch.finfo(like.dtype).min
    # In f16 the lowest float is no more than a large bias, which rounds the scores away.
    hiding = random.choice([-math.inf, lowest if like.dtype != torch.half else -math.inf])
    seen = random.choice([0, 0, torch.randn(like.shape)])
    return torch.where(is_seen, seen, hiding).to(like.dtype).expand(like.shape).contiguous()


def exactly(signature, tensors, dy):
    q, k, v, *masks = (each.double() for each in tensors)
    leaves = [each.requires_grad_() for each in (q, k, v)]
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if signature.scale is None else signature.scale)
    scores = scores + sum(masks)
    if signature.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    y = torch.ops.aten._safe_softmax(scores, -1) @ v
    return y.detach(), dy is not None and torch.autograd.grad(y, leaves, dy.double())


def attention_faults_by_seed(target, seeds, device="cuda-sim", **limits):
    signatures = [draw_attention(Random(seed), **limits) for seed in seeds]
    arguments, references = [], []
    for seed, signature in zip(seeds, signatures):
        torch.manual_seed(seed)
        args = list(signature.sample_args(seed))
        if signature.mask_shape:
            args[-1] = draw_mask(Random(seed), args[-1])
        if signature.direction == "forward":
            references.append([exactly(signature, args, None)[0]])
        else:
            y, gradients = exactly(signature, [*args[1:4], *args[5:]], args[0])
            args[4].copy_(y)
            references.append(gradients)
        arguments += args
    results = sw.compile(Several(signatures), target=target, device=device)(*arguments)
    results, faults = iter(results if isinstance(results, tuple) else [results]), {}
    for seed, signature, exact in zip(seeds, signatures, references):
        # With one key, dQ and dK are zero but for rounding, so all three are judged as one.
        found = torch.cat([next(results).flatten() for _ in exact])
        if fault := verify([found], [torch.cat([each.flatten() for each in exact])]).fault:
            faults[seed] = f"{signature.name}: {fault}"
    return faults
