"""Replacements for the functions that behave differently when torch traces them than in eager.

They cannot be decompositions, because torch expands these functions before it consults a table.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Call `one_hot` through a gather, which raises for a class that is out of range.

    torch's traced form would give zeros for such a class.
    """
    if num_classes != -1 and tensor.dtype == torch.int64:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.gather(0, tensor.flatten()).view(tensor.shape)
    return functional.one_hot(tensor, num_classes)


def _multilabel_margin_loss(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the loss without the batch axis that torch's traced form adds to a lone sample."""
    loss = functional.multilabel_margin_loss(input, *args, **kwargs)
    return loss if input.dim() > 1 else loss.reshape(())


EAGER_EQUIVALENTS: dict[Any, Callable[..., Tensor]] = {
    functional.one_hot: _one_hot,
    functional.multilabel_margin_loss: _multilabel_margin_loss,
}
