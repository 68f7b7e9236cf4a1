"""Draws Python programs that tracing may get wrong, with examples that would hide it.

Values are small integers, so that no comparison depends on rounding.
"""

import functools
import linecache
from dataclasses import dataclass
from random import Random

import numpy as np
import torch

# Each statement changes `y`, which like the arguments `x` and `m` has the shape (n, k, 4).
_VIEWS = [
    "y = y.transpose(0, 1).reshape(n, k, 4)",
    "y = y.flip({axis}) + y.roll({small}, {axis})",
    "y = y[..., :1].expand(n, k, 4) + m",
    "y = torch.cat(y.chunk(2, -1)[::-1], -1)",
    "y = y.permute(2, 0, 1).contiguous().permute(1, 2, 0)",
    "y = y + y[-1:] - y[:, :1]",
    "y = y + y.squeeze({axis}).sum(0).sum()",
    "y = y @ self.weight + self.buffer",
    "y = y + y.unflatten(-1, (2, 2)).diagonal(0, -2, -1).repeat(1, 1, 2)",
]
_IN_PLACE = [
    "v = y[..., 1:3]\nv.mul_({small})",
    "y[0] = m[-1]",
    "y[:, -1, ::2] += {small}",
    "v = y.transpose(0, 2)\nv[1].zero_()\ny = y + v.transpose(0, 2)",
    "v = y.clone()\ny.add_(m).relu_()\ny = y - v",
    "a, b = y.chunk(2, -1)\na.copy_(b * 2)\nb.neg_()",
    "v = y.detach()\nv.clamp_(-{small}, {small})",
    "v = y.contiguous()\nv += 1",
    "y.data.sub_(m)",
    "v = torch.zeros(n, k, 4)\nv[..., 1:] = y[..., :3]\ny = v",
    "torch.add(y, m, out=y)",
]
_MASKED = [
    "y[y < 0] = {small}",
    "y[m > 0] = 0",
    "y[m[..., 0] > 0] = self.buffer",
    "y[:, m[0, :, 1] > 0] = -{small}",
    "y[..., self.buffer > 0] = {small}",
    "y[(y > 0) & (m < 1)] = y.amax()",
    "y.masked_fill_(m == 0, {small})",
    "y = torch.where(m > y, m, y)",
    "y.index_put_((m > 0,), torch.tensor(1.0), accumulate=True)",
    "y[..., [0, 2]] = {small}",
]
_SIZES = [
    "y = y * (n * {large}) / {large}",
    "y = y + (torch.arange(4) + n * k * {large}) % 7",
    "y = y + n * {large} // 7 % 5",
    "y = y + torch.full((4,), k * k * {large}) // {large}",
    "y = y * {large} / (n * {large}) * n",
    "y = y + (torch.arange(4) * {large} < n * {large})",
    "y = y + y[n * {large} % 7 % n]",
    "y = y + (y.double() * 0 + 1 / n).mul(2**30).frac().gt(0.1)",
    "y = y + y[: n - n // 2].sum(0) + max(n, k)",
    "y = y + torch.arange(n)[:, None, None] * k",
]
_CONDITIONS = ["n == 1", "n > 1", "k != 1", "n == k", "n == 1 and k == 1", "n % 2", "n * k > 6"]
_BRANCHES = [
    "y = y * m",
    "y = y - y.sum(0)",
    "y = y.flip(0)",
    "y = y * y",
    "y = y.expand(n, k, 4) * 1",
]
_STATE = [
    "self.buffer = self.buffer + y.sum((0, 1))\ny = y + self.buffer",
    "self.plain = self.plain + 1\ny = y + self.plain",
    "self.buffer.add_(1)\ny = y + self.buffer",
    "self.plain.mul_(2)\ny = y + self.plain",
    "self.plain[0] += 1\ny = y + self.plain",
    "self.weight.data = self.weight.data.clamp(-1, 1) * 2\ny = y @ self.weight",
    "if self.kept is None:\n    self.kept = y.sum((0, 1))\ny = y + self.kept",
    "if self.table is None:\n    self.table = torch.arange(4.0)\ny = y + self.table",
    "self.last = y * 2",
    "self.seen.append(y.sum())",
    "self.seen.append(y.sum())\ny = y + sum(self.seen)",
    "self.calls += 1",
    "y = y + CACHE.setdefault('ones', torch.ones(4))",
    "y = y + cached_range(4)",
    "type(self).shared = y.sum()",
    "self.helper.value = y + 1",
    "x.add_(1)",
    "with torch.autocast('cpu', torch.bfloat16):\n    v = m @ self.weight\ny = y + v",
]
_ESCAPES = [
    "y = y + torch.from_numpy(y.detach().numpy() * 2)",
    "y = y + torch.from_numpy(np.square(torch.arange(4.0).numpy()))",
    "y = y + torch.from_numpy(np.arange(4, dtype='float32'))",
    "y = y + torch.as_tensor(np.asarray(self.plain) * 2)",
    "y = y + y.sum().item()",
    "y = y + float(m.max())",
    "y = y + torch.tensor(self.buffer.tolist())",
    "y = y + torch.tensor([y.max(), y.min(), y.sum(), m.max()])",
    "if y.sum() > 0:\n    y = y + 1",
    "try:\n    y = y + int(m.max())\nexcept Exception:\n    y = y - 1",
    "y = y + (y.data_ptr() != m.data_ptr())",
    "y = y + self.weight.data[0]",
]
_KINDS = {"views": _VIEWS, "in place": _IN_PLACE, "masked": _MASKED, "sizes": _SIZES}
_KINDS |= {"branches": _BRANCHES, "state": _STATE, "escapes": _ESCAPES}
# The last two are mostly refused, and would hide the statements beside them.
_WEIGHTS = (3, 3, 3, 3, 3, 2, 1)
_SOURCE = """
CACHE = {{}}

@functools.lru_cache
def cached_range(count):
    return torch.arange(float(count))

class Helper:
    value = None

class Program(torch.nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(16.0).view(4, 4) % 5 - 2)
        self.register_buffer("buffer", torch.tensor([1.0, -2, 0, 3]))
        self.plain, self.helper = torch.tensor([2.0, 1, -1, 0]), Helper()
        self.kept, self.table, self.seen, self.calls = None, None, [], 0

    def forward(self, x, m):
        n, k = x.shape[:2]
        y = x * 2
{body}
        return y
"""


@dataclass(frozen=True)
class Drawn:
    source: str
    # Whether `sw.compile` gets a function that calls the module.
    is_wrapped: bool
    # The axes whose sizes may change.
    changing: tuple[int, ...]
    example: tuple[torch.Tensor, torch.Tensor]
    calls: list[tuple[torch.Tensor, torch.Tensor]]

    def instance(self):
        """Return a model, and the globals that are its alone."""
        name = f"<program {abs(hash(self.source))}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        scope = {"__name__": "drawn", "functools": functools, "np": np, "torch": torch}
        exec(compile(self.source, name, "exec"), scope)
        return scope["Program"](), scope


def draw_program(seed):
    random = Random(seed)
    generator = torch.Generator().manual_seed(seed)
    kinds = random.choices(list(_KINDS), _WEIGHTS, k=random.randint(1, 4))
    lines = [line for kind in kinds for line in _statement(random, kind).splitlines()]
    about_sizes = "sizes" in kinds or "branches" in kinds
    changes = random.random() < (0.35 if about_sizes else 0.08)
    changing = random.choice([(0,), (0,), (0, 1)]) if changes else ()
    sizes = random.choice([(2, 3), (2, 2), (2, 3), (1, 3), (2, 1), (3, 2)])

    def values(n, k):
        return torch.randint(-3, 4, (n, k, 4), generator=generator).float()

    def other_sizes(choices):
        return [random.choice(choices) if a in changing else n for a, n in enumerate(sizes)]

    fills = [torch.zeros_like, torch.zeros_like, torch.ones_like, torch.clone]
    example = tuple(random.choice(fills)(values(*sizes)) for _ in range(2))
    shapes = sizes, other_sizes([3, 4, 5]), other_sizes([1, 1, 1, 2])
    source = _SOURCE.format(body="\n".join(" " * 8 + line for line in lines))
    calls = [(values(*shape), values(*shape)) for shape in shapes]
    return Drawn(source, random.random() < 0.3, changing, example, calls)


def _statement(random, kind):
    text = random.choice(_KINDS[kind])
    if kind == "branches":
        text = f"if {random.choice(_CONDITIONS)}:\n    {text}"
    large = random.choice([2**28, 2**29])
    return text.format(axis=random.randrange(2), small=random.randint(1, 3), large=large)
