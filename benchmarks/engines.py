"""The engines that a CPU user would otherwise run a model on, each with torch's thread count."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], Any]


def channels_last(model: nn.Module, args: Sequence[Tensor]) -> tuple[nn.Module, list[Tensor]]:
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return model, [
        t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in args
    ]


def inductor(model: nn.Module, args: Sequence[Tensor]) -> Call:
    torch._inductor.config.freezing = True
    return partial(torch.compile(model, dynamic=False), *args)


def export_onnx(model: nn.Module, args: Sequence[Tensor], path: Path) -> None:
    # Otherwise the exporter fails on a view of what Swin's attention returns.
    with sdpa_kernel(SDPBackend.MATH):
        torch.onnx.export(model, tuple(args), path, verbose=False)


@lru_cache(1)
def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its workers still spin within a run. After it they would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def onnx_runtime(path: Path, args: Sequence[Tensor]) -> Call:
    session = _session(path)
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), args)}
    return lambda: session.run(None, feed)[0]


def openvino(path: Path, args: Sequence[Tensor]) -> Call:
    """It would take bf16 where the processor has that."""
    import openvino as ov

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays = [tensor.numpy() for tensor in args]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
