"""The key under which a captured graph is cached: all that its compiled form can depend on."""

import hashlib
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from stridewise.dynamo.captured import ANY_STRIDE, Captured, NodeToken
from stridewise.dynamo.scripts import NotStorableError
from stridewise.passes.cache import cache_key
from stridewise.runtime_bench.devices.torch_switches import torch_tf32_settings

_LITERALS = (
    type(None), bool, int, float, str, types.EllipsisType,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_TORCH = str(Path(torch.__file__).parent)
_BUILT_IN = ("torch", "_operator", "math", "builtins")


def graph_key(module: fx.GraphModule, captured: Captured, *settings: object) -> str:
    """Return a graph's key, or raise `NotStorableError` if it calls code that we cannot hash."""
    tokens = list(map(_spelled, captured.every_token()))
    # A profile names layers and lines, and they are part of what is stored.
    places = [
        (node.meta.get("stack_trace"), str(node.meta.get("nn_module_stack", {}).values()))
        for node in module.graph.nodes
    ]
    content = repr((tokens, places, *_assumptions(captured.env), *_torch_state()))
    return cache_key(hashlib.sha256(content.encode()).digest(), *settings)


def _spelled(token: Any) -> str:
    if isinstance(token, torch.SymInt | torch.SymBool):
        return f"size {token.node.expr}"
    if token is ANY_STRIDE or token is FakeTensor:
        return "any" if token is ANY_STRIDE else "tensor"
    if type(token) in _LITERALS or isinstance(token, NodeToken):
        return repr(token)
    if isinstance(token, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_torchs = str(token).startswith(("aten.", "prims."))
    elif isinstance(token, types.BuiltinFunctionType):
        is_torchs = (token.__module__ or "").partition(".")[0] in _BUILT_IN
    else:
        is_function = isinstance(token, types.FunctionType)
        is_torchs = is_function and token.__code__.co_filename.startswith(_TORCH)
    if not is_torchs:
        raise NotStorableError(f"it holds a {type(token).__name__}")
    name = token.__name__ if hasattr(token, "__qualname__") else token
    return f"{type(token).__name__} {token.__module__} {name}"


def _assumptions(env: Any) -> Iterator[object]:
    """Yield what tracing may take for granted of the dynamic sizes, and roughly their examples.

    Schedules are chosen for the examples, so one that is far off gets kernels of its own.
    """
    if env:
        yield [str(guard.expr) for guard in env.guards]
        yield sorted(map(str, env.var_to_range.items()))
        yield sorted((str(s), int(n).bit_length() // 2) for s, n in env.backed_var_to_val.items())


def _torch_state() -> Sequence[object]:
    """Return torch's release, and the switches that decide what its functions dispatch to."""
    backends: Any = torch.backends
    attention = (
        "flash_sdp_enabled",
        "mem_efficient_sdp_enabled",
        "math_sdp_enabled",
        "cudnn_sdp_enabled",
    )
    return (
        torch.__version__,
        torch.version.git_version,
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch._functorch.config.save_config_portable(),
        torch.is_inference_mode_enabled(),
        torch.get_default_device(),
        [
            getattr(backends.cuda, name)()
            for name in (*attention, "fp16_bf16_reduction_math_sdp_allowed")
        ],
        torch._C._get_sdp_priority_order(),
        backends.mha.get_fastpath_enabled(),
        [each.enabled for each in (backends.mkldnn, backends.cudnn, backends.opt_einsum)],
        torch_tf32_settings(),
    )
