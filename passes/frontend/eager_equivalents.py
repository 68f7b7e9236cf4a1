"""Functions that torch traces otherwise than it runs them, in forms that do as eager does.

torch takes these apart before any table of decompositions is asked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """The traced form gives zeros for a class that is out of range, where a gather raises."""
    if num_classes != -1 and tensor.dtype == torch.int64:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.gather(0, tensor.flatten()).view(tensor.shape)
    return functional.one_hot(tensor, num_classes)


def _multilabel_margin_loss(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The traced form gives a lone sample a batch axis."""
    loss = functional.multilabel_margin_loss(input, *args, **kwargs)
    return loss if input.dim() > 1 else loss.reshape(())


STAND_INS: dict[Any, Callable[..., Tensor]] = {
    functional.one_hot: _one_hot,
    functional.multilabel_margin_loss: _multilabel_margin_loss,
}
