"""Runs a call stage by stage, so that gradients can take the memory of saved activations."""

import torch

from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.arguments import Fitted


def run_in_stages(
    session: Session, tensors: dict[int, torch.Tensor], fitted: Fitted
) -> list[torch.Tensor]:
    """Return a call's results. `tensors` has the inputs by position, and loses each when done."""
    assert session.manifest.plan
    stages, first, device = session.manifest.plan.stages, len(tensors), session.torch_device
    failed = first + len(fitted.outputs)
    if session.manifest.checks:
        tensors[failed] = torch.empty(1, dtype=torch.int32, device=device)
    last_use = {n: number for number, (_, used) in enumerate(stages) for n in used}

    def tensor(n: int) -> torch.Tensor:
        if n not in tensors:
            tensors[n] = fitted.outputs[n - first].empty(device)
        return tensors[n]

    for number, (_, used) in enumerate(stages):
        session.run_stage(number, {n: tensor(n) for n in used})
        for n in used:
            if n < first and last_use[n] == number:
                del tensors[n]
    if session.manifest.checks:
        session.raise_if_failed(tensors[failed])
    return list(map(tensor, range(first, failed)))
