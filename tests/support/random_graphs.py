"""Random graphs of small, odd shapes, in which our kernels meet IREE's and share its buffers."""

from random import Random

import torch
import torch.nn.functional as F

import stridewise as sw
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE, verify

_STEPS, _MOST_ELEMENTS = 14, 20_000


def _weights(random, like, *shape):
    generator = torch.Generator().manual_seed(random.randrange(2**31))
    return (torch.randn(shape, generator=generator) / like.shape[1] ** 0.5).to(like.dtype)


def _part(random, x):
    axis = random.randrange(4)
    start = random.randrange(x.shape[axis])
    stop, step = random.randint(start + 1, x.shape[axis]), random.choice([1, 1, 2])
    return (slice(None),) * axis + (slice(start, stop, step),)


def _updated(x, part):
    """From a part of the same size at the start of the axis, which may overlap it."""
    changed = x.clone()
    changed[part] = x[tuple(map(slice, x[part].shape))].cos()
    return changed


def _draw_step(random, x, earlier):
    """A function of `x` and of the tensors so far, and the weights that it takes after those."""
    (_, channels, *_, width), k = x.shape, random.choice([1, 3, 8, 17])
    axis, part, order = random.randrange(4), _part(random, x), random.sample(range(4), 4)
    twin = random.choice([i for i, other in enumerate(earlier) if other.shape == x.shape])
    sides, stride = [random.randrange(3) for _ in range(4)], random.choice([1, 1, 2])
    taps = random.choice([1, 3])
    steps = {
        "conv": (lambda x, _, w: F.conv2d(x, w, None, stride, taps // 2), k, channels, taps, taps),
        "depthwise": (
            lambda x, _, w: F.conv2d(x, w, padding=1, groups=channels),
            channels,
            1,
            3,
            3,
        ),
        "transposed": (lambda x, _, w: F.conv_transpose2d(x, w, stride=stride), channels, k, 2, 2),
        "linear": (lambda x, _, w: F.linear(x, w), k, width),
        "bias": (lambda x, _, w: x + w, channels, 1, 1),
        "residual": (lambda x, earlier, _: x + earlier[twin],),
        "gate": (lambda x, earlier, _: x * earlier[twin].mean(axis, keepdim=True).sigmoid(),),
        "silu": (lambda x, *_: F.silu(x),),
        "cat": (lambda x, earlier, _: torch.cat([earlier[twin].tanh(), x], axis),),
        "slice": (lambda x, *_: x[part],),
        "update": (lambda x, *_: _updated(x, part),),
        "scatter": (lambda x, *_: x.index_add(axis, x.new_zeros(x.shape[axis]).long(), x.sin()),),
        "sort": (lambda x, *_: x.sort(axis).values,),
        "pad": (lambda x, *_: F.pad(x, sides),),
        "permute": (lambda x, *_: x.permute(order),),
        "reshape": (lambda x, *_: x.reshape([x.shape[axis] for axis in order]),),
        "max pool": (lambda x, *_: F.max_pool2d(x, 3, stride, 1),),
        "mean pool": (lambda x, *_: F.avg_pool2d(x, 2, stride, 1),),
        "resize": (lambda x, *_: F.interpolate(x, (k, 5), mode=["nearest", "bilinear"][axis % 2]),),
        "softmax": (lambda x, *_: x.softmax(axis),),
        "attention": (lambda x, earlier, _: F.scaled_dot_product_attention(x, earlier[twin], x),),
    }
    name = random.choice(list(steps))
    function, *shape = steps[name]
    return name, function, _weights(random, x, *shape)


class RandomGraph(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        random, self.steps, self.weights = Random(seed), [], torch.nn.ParameterList()
        layout = sw.Permutation(random.sample(range(4), 4))
        shape = [random.choice(sizes) for sizes in ([1, 2, 3], [1, 3, 8], [1, 5, 9], [2, 7, 16])]
        self.example = layout.inverse()(_weights(random, torch.empty(1, 1), *layout(shape)))
        tensors = [self.example]
        while len(self.steps) < _STEPS:
            source = max(len(tensors) - random.choice([1, 1, 1, 2, 5]), 0)
            name, function, weights = _draw_step(random, tensors[source], tensors)
            if (result := function(tensors[source], tensors, weights)).numel() <= _MOST_ELEMENTS:
                self.steps.append((name, source, function))
                self.weights.append(weights)
                tensors.append(result)
        self.returned = [-1, *random.sample(range(_STEPS), 3)]

    def forward(self, x):
        tensors = [x]
        for (_, source, function), weights in zip(self.steps, self.weights):
            tensors.append(function(tensors[source], tensors, weights))
        return [tensors[position] for position in self.returned]


def fault_of(seed, target):
    graph, wide = RandomGraph(seed), RandomGraph(seed).double()
    x, steps = graph.example.clone(), ", ".join(name for name, *_ in graph.steps)
    try:
        kernel = sw.compile(graph, (x,), target=target)
    except sw.StridewiseError as error:
        return f"{steps}: {error}"
    with torch.no_grad():
        expected = wide(x.double())
    # Twice, since a call could spoil the argument, a weight or the arena.
    for _ in range(2):
        if fault := verify(kernel(x), expected, MODEL_TOLERANCE).fault:
            return f"{steps}: {fault}"
    return None if torch.equal(x, graph.example) else f"{steps}: the argument was changed"


def graph_faults_by_seed(target, seeds):
    return {seed: fault for seed in seeds if (fault := fault_of(seed, target))}
