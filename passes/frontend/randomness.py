"""Random tensors from `stridewise.random_bits`, and torch's random ops in terms of them.

Each of torch's ops becomes a *seed*, two words that torch's own generator draws, and pure ops that
fuse like any others. So `torch.manual_seed` repeats a run, though not with eager's numbers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from stridewise.core.permutation import Permutation
from stridewise.passes.signatures.random_math import RANDOM_BITS, dropout_factors, high_bits
from stridewise.passes.signatures.tensors import at_least_f32

aten = torch.ops.aten

_SEED_RANGE = -(2**31), 2**31
# The bits that a number below 1 can have in each dtype, such that all values are equally far apart.
_FRACTION_BITS = {torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}
_MOST_INTEGERS = 2**24

RANDOM_REWRITES: dict[Any, Callable[..., Any]] = {}


class Key:
    """A seed. Each tensor that it draws is independent of the others."""

    def __init__(self, seed: Tensor) -> None:
        self._seed, self._draws = seed, itertools.count()

    def integers(self, shape: Sequence[int], bits: int) -> Tensor:
        """Return int32 numbers from 0 up to 2 ** `bits`."""
        return cast(Tensor, high_bits(RANDOM_BITS(self._seed, shape, next(self._draws)), bits))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return f32 numbers from 0 up to 1, which `dtype` holds exactly."""
        bits = _FRACTION_BITS[dtype]
        return self.integers(shape, bits).float() * 2.0**-bits

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Return f32 numbers of the standard normal distribution, by Box and Muller's transform."""
        radius, angle = self.uniform(shape), self.uniform(shape)
        return ((1 - radius).log() * -2).sqrt() * (angle * (2 * math.pi)).cos()


def new_seed(device: torch.device, *count: int) -> Any:
    """Draw one seed from torch's generator for a device, or a tensor of `count` of them."""
    return aten.randint.low(*_SEED_RANGE, [*count, 2], dtype=torch.int32, device=device)


def draws_seeds(node: fx.Node) -> bool:
    """Return whether a node is a call of `new_seed`."""
    return node.target is aten.randint.low and node.args[:2] == _SEED_RANGE


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a rewrite. An op that is given a generator of its own stays in torch."""

    def register(rewrite: Callable[..., Any]) -> None:
        def unless_given(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            return rewrite(*args, **kwargs) if generator is None else NotImplemented

        RANDOM_REWRITES.update(dict.fromkeys(ops, unless_given))

    return register


def _laid_out_as(x: Tensor, draw: Callable[[Tensor, Sequence[int]], Tensor]) -> Tensor:
    """Return what `draw` makes of a new seed and a shape, counting through `x` in memory order."""
    order = Permutation(x.dim_order())
    return draw(new_seed(x.device), order(x.shape)).permute(order.inverse().axes)


def _filled(x: Tensor, draw: Callable[[Key, Sequence[int]], Tensor]) -> Any:
    if x.dtype not in _FRACTION_BITS:
        return NotImplemented
    return _laid_out_as(x, lambda seed, shape: draw(Key(seed), shape)).to(x.dtype)


@_rewrites(aten.native_dropout.default)
def _dropout(x: Tensor, chance: float, train: bool | None) -> Any:
    if train is False or chance in (0, 1):
        stays = train is False or chance == 0
        return x * stays, torch.full_like(x, stays, dtype=torch.bool)
    chance = float(chance)
    kept = _laid_out_as(x, lambda seed, shape: dropout_factors(seed, shape, chance)[0])
    return x * kept * (1 / (1 - chance)), kept


@_rewrites(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
def _bernoulli(x: Tensor, p: Tensor | float | None = None) -> Any:
    if isinstance(p, float) and not 0 <= p <= 1:
        return NotImplemented
    drawn = _laid_out_as(x, lambda seed, shape: Key(seed).uniform(shape))
    if p is None:
        return (drawn < at_least_f32(x)).to(x.dtype).contiguous()
    return (drawn < p).to(x.dtype)


@_rewrites(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1) -> Any:
    if (low, high) == (0, 1):
        return _filled(x, lambda key, shape: key.uniform(shape, x.dtype))
    drawn = _filled(x, lambda key, shape: key.uniform(shape) * (high - low) + low)
    if drawn is NotImplemented or low > high:
        return NotImplemented
    # Rounding may reach the upper end, which is not part of the range.
    return torch.where(drawn >= high, low, drawn)


@_rewrites(aten.normal_functional.default)
def _normal(x: Tensor, mean: float = 0, std: float = 1) -> Any:
    if std < 0:
        return NotImplemented
    return _filled(x, lambda key, shape: key.normal(shape) * std + mean)


def _integers(x: Tensor, low: int, high: int) -> Any:
    """Draw 48 bits as a fraction of the range, so that no value is likelier than by 2 ** -24."""
    is_plain = isinstance(low, int) and isinstance(high, int) and 0 < high - low <= _MOST_INTEGERS
    if not is_plain or x.dtype not in (torch.int32, torch.int64):
        return NotImplemented

    def draw(seed: Tensor, shape: Sequence[int]) -> Any:
        key = Key(seed)
        coarse, fine = (key.integers(shape, 24).long() * (high - low) for _ in range(2))
        return (coarse + (fine >> 24) >> 24) + low

    return _laid_out_as(x, draw).to(x.dtype)


def _blank(shape: Sequence[int], default: torch.dtype | None = None, **given: Any) -> Tensor:
    return torch.empty(shape, dtype=given.get("dtype") or default, device=given.get("device"))


for _new, _like, _fill in (
    (aten.rand.default, aten.rand_like.default, aten.uniform.default),
    (aten.randn.default, aten.randn_like.default, aten.normal_functional.default),
):
    _draw = RANDOM_REWRITES[_fill]
    _rewrites(_new)(lambda shape, draw=_draw, **given: draw(_blank(shape, **given)))
    _rewrites(_like)(lambda x, draw=_draw, **given: draw(torch.empty_like(x, **given)))


@_rewrites(aten.randint.low, aten.randint.default)
def _new_integers(*args: Any, **given: Any) -> Any:
    *_, low, high, shape = 0, *args
    if (low, high) == _SEED_RANGE:
        return NotImplemented
    return _integers(_blank(shape, torch.int64, **given), low, high)


@_rewrites(aten.randint_like.low_dtype, aten.randint_like.default)
def _integers_like(x: Tensor, *ends: int, **given: Any) -> Any:
    return _integers(torch.empty_like(x, **given), *(0, *ends)[-2:])
