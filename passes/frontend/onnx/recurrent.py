"""ONNX's recurrent layers.

The usual cells are one kernel for a sequence of any length. One with peepholes, clipping or other
activations is unrolled, so its length has to be static.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.onnx.movement import reverse_sequences
from stridewise.passes.frontend.onnx.table import Node, choice, operator
from stridewise.passes.frontend.sequential import recur

Maybe = Tensor | None
_ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@operator(*_USUAL)
def _layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Maybe = None,
    lengths: Maybe = None,
    h: Maybe = None,
    c: Maybe = None,
    peepholes: Maybe = None,
    *,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> Any:
    choice("input_forget", input_forget, {0: None})
    ways, usual = choice("direction", direction, _REVERSED), _USUAL[node.op]
    names = [name.lower() for name in activations][: len(usual) * len(ways)] or usual * len(ways)
    x = x.transpose(0, 1) if layout else x
    zeros = x.new_zeros(len(ways), x.shape[1], r.shape[2])
    given = (h, c)[: 1 + (node.op == "LSTM")]
    first = [zeros if s is None else s.transpose(0, 1) if layout else s for s in given]
    for state in first:
        torch._check(state.shape[1] == x.shape[1], lambda: "its initial state has another batch")
    for_x, for_h = (r.new_zeros(len(r), 2 * r.shape[1]) if bias is None else bias).chunk(2, -1)

    def in_turn(way: int, sequence: Tensor) -> Tensor:
        """Put a sequence in the order in which a direction takes its steps, or back."""
        if not ways[way]:
            return sequence
        return sequence.flip(0) if lengths is None else reverse_sequences(sequence, lengths)

    inputs = torch.stack([in_turn(n, x) @ w[n].T + for_x[n] for n in range(len(ways))])
    cell = names[0] if node.op == "RNN" else node.op.lower()
    is_usual = names == usual * len(ways) or set(names) == {cell} == {"relu"}
    if is_usual and clip is None and peepholes is None and (linear_before_reset or cell != "gru"):
        states = recur(cell, inputs, r, for_h, first).to(x.dtype)
    else:
        choice("clip", clip if cell == "lstm" else None, {None: None})
        functions = [_activation(name, clip) for name in names]
        step = {"lstm": _lstm, "gru": _gru}.get(cell, _plain)
        extras = [linear_before_reset] * len(ways) if peepholes is None else peepholes
        layers = (
            _unrolled(step, inputs[n], [s[n] for s in first], r[n], for_h[n], own, extras[n])
            for n in range(len(ways))
            for own in [functions[n * len(usual) :]]
        )
        states = torch.stack(list(layers), 1)
    y, last = states[0], states[:, :, -1]
    if lengths is not None:
        rows, steps = (torch.arange(size, device=x.device) for size in (x.shape[1], x.shape[0]))
        y = torch.where((steps[:, None] < lengths)[..., None], y, 0)
        last = torch.where(lengths[:, None] > 0, states[:, :, (lengths - 1).long(), rows], 0)
    y = torch.stack([in_turn(n, y[n]) for n in range(len(ways))], 1)
    return (y.permute(2, 0, 1, 3), *last.transpose(1, 2)) if layout else (y, *last)


def _activation(name: str, clip: float | None) -> Any:
    function = choice("activation", name, _ACTIVATIONS)
    return function if clip is None else lambda gates: function(gates.clamp(-clip, clip))


def _unrolled(step: Callable[..., Any], inputs: Tensor, first: Any, *settings: Any) -> Tensor:
    if not isinstance(inputs.shape[0], int):
        raise UnsupportedError("its cell takes only a static length: pass dynamic_shapes=False")
    states = [first]
    for x in inputs.unbind():
        states.append(torch.stack(step(x, states[-1], *settings)))
    return torch.stack(states[1:], 1)


def _plain(x: Tensor, state: Any, r: Tensor, bias: Tensor, f: Any, _: object) -> list[Tensor]:
    return [f[0](x + state[0] @ r.T + bias)]


def _gru(x: Tensor, state: Any, r: Tensor, bias: Tensor, f: Any, is_linear: int) -> list[Tensor]:
    xs, rs, biases = x.chunk(3, -1), r.chunk(3), bias.chunk(3)

    def projected(gate: int, hidden: Tensor) -> Tensor:
        return hidden @ rs[gate].T + biases[gate]

    kept, reset = (f[0](xs[gate] + projected(gate, state[0])) for gate in range(2))
    past = reset * projected(2, state[0]) if is_linear else projected(2, reset * state[0])
    return [(1 - kept) * f[1](xs[2] + past) + kept * state[0]]


def _lstm(x: Tensor, state: Any, r: Tensor, bias: Tensor, f: Any, peepholes: Any) -> list[Tensor]:
    # The gates lie in the order input, output, forget, cell.
    parts = (x + state[0] @ r.T + bias).chunk(4, -1)

    def gate(number: int, memory: Tensor) -> Any:
        seen = peepholes.chunk(3)[number] * memory if isinstance(peepholes, Tensor) else 0
        return f[0](parts[number] + seen)

    memory = gate(2, state[1]) * state[1] + gate(0, state[1]) * f[1](parts[3])
    return [gate(1, memory) * f[2](memory), memory]
