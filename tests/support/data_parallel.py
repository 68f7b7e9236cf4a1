"""One of two processes that train over gloo, and check their weights against one process's."""

import copy
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from stridewise.dynamo.recording import recorded_calls

WIDTH = 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).relu()


def compiled(model):
    return torch.compile(model, backend="stridewise", options={"strict": True})


def replicated(model):
    # A block fills a bucket, so Dynamo splits the graph between the blocks.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for each in *model.children(), model:
        fully_shard(each, mesh=mesh)
    return model


def with_compiled_blocks(model):
    for block in model:
        block.compile(backend="stridewise", options={"strict": True})
    return model


WAYS = {
    "compile(DDP)": lambda model: compiled(replicated(model)),
    "DDP(compile)": lambda model: replicated(compiled(model)),
    "compile(FSDP)": lambda model: compiled(sharded(model)),
    "FSDP(compile)": lambda model: sharded(with_compiled_blocks(model)),
}


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


if __name__ == "__main__":
    rank = int(sys.argv[1])
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = nn.Sequential(Block(), Block()), torch.randn(2, 8, WIDTH)
    alone = trained(copy.deepcopy(model), batches)
    for name, wrap in WAYS.items():
        torch.compiler.reset()
        with recorded_calls() as calls:
            found = trained(wrap(copy.deepcopy(model)), batches.chunk(2, 1)[rank].contiguous())
        assert {call.kernel.name for call in calls} == {"forward", "backward"}, name
        torch.testing.assert_close(found, alone)
        print(name)
    distributed.destroy_process_group()
