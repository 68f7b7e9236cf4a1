"""A kernel's real CUDA session over the stand-in driver, with host tensors for the card's."""

from types import SimpleNamespace

import torch

from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.runtime_bench.devices.cuda_session import Streams, StreamSession
from stridewise.runtime_bench.devices.gpu_session import Gpu
from stridewise.runtime_bench.devices.simulated_card import Card
from stridewise.runtime_bench.devices.stand_in_driver import StandInDriver
from stridewise.runtime_bench.devices.stand_in_process import binary_of, connection


def on_the_stand_in(kernel, driver_class=Driver):
    """Returns the stand-in, the driver, and torch's made-up streams, which can be changed."""
    manifest = kernel.artifact.manifest
    stand_in = StandInDriver(Card(manifest.target))
    state = SimpleNamespace(stand_in=stand_in, stream=0, capturing=False, lent=[], held=[])
    state.driver = driver_class(stand_in.look_up, 0)

    def on_card(tensor):
        state.held.append(tensor)
        stand_in.card.memory.register(tensor.data_ptr(), tensor.nbytes)
        return tensor

    streams = Streams(lambda: state.stream, lambda: state.capturing, state.lent.append)
    gpu = Gpu("cuda://0", "stand-in", manifest.target, 0, torch.device("cpu"))
    plan = connection().plan(binary_of(kernel.artifact))

    class Session(StreamSession):
        def _allocate(self, nbytes):
            return on_card(super()._allocate(nbytes))

    kernel._session = Session(manifest, gpu, plan, state.driver, streams)
    state.on_card, state.launches = on_card, len(plan.call)
    return state
