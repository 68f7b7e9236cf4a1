"""A small Llama-like decoder with a static KV cache, written as transformers writes one."""

import torch
from torch import nn
from torch.nn import functional


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Layer(nn.Module):
    def __init__(self, width, heads, shared, length):
        super().__init__()
        self.dim = width // heads
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, shared * self.dim, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)
        self.before, self.after = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.register_buffer("keys", torch.zeros(1, shared, length, self.dim))
        self.register_buffer("values", torch.zeros(1, shared, length, self.dim))

    def forward(self, x, positions, cos, sin, mask):
        h = self.before(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.dim)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        self.keys.index_copy_(2, positions, rotated(k, cos, sin))
        self.values[:, :, positions] = v
        mixed = functional.scaled_dot_product_attention(
            rotated(q, cos, sin), self.keys, self.values, mask, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.after(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, layers=1, width=64, heads=4, shared=2, length=160):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.layers = nn.ModuleList(Layer(width, heads, shared, length) for _ in range(layers))
        rates = 100.0 ** -torch.linspace(0, 1, width // heads // 2)
        self.register_buffer("rates", rates.repeat(2))
        self.length = length

    def forward(self, tokens, positions):
        x, angles = self.embedding(tokens), positions[:, None] * self.rates
        mask = torch.arange(self.length) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, positions, angles.cos().to(x.dtype), angles.sin().to(x.dtype), mask)
        return x
