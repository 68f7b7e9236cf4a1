"""Calls a compiled program on numpy arrays, for installations without torch."""

from typing import Any

import numpy as np

from stridewise.core.aliasing import check_updated_arrays
from stridewise.core.artifact import Artifact, Interface
from stridewise.core.nesting import Nesting, flat_arguments
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.devices.host_memory import HostMemory, numpy_dtype
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.without_torch import session_for_arrays
from stridewise.runtime_bench.runtime.loaded import LoadedProgram
from stridewise.runtime_bench.runtime.sizing import Sizer


class ArrayKernel(LoadedProgram):
    """A compiled program that takes and returns numpy arrays, with axes in logical order.

    Threads may share one; calls take turns.
    """

    def __init__(self, artifact: Artifact, device: str | None = None) -> None:
        super().__init__(artifact, device)
        # A device that cannot run the program is reported now, and not in the first call.
        manifest = self.session.manifest
        self._sizer = Sizer(manifest, lambda *fitted: fitted) if manifest.dynamic else None
        interface = manifest.interface
        self._inputs = Nesting(interface.input_tree) if interface.input_tree else None
        self._outputs = Nesting(interface.output_tree) if interface.output_tree else None

    def _open(self) -> Session:
        return session_for_arrays(self.artifact, self._uri)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        manifest, session = self.artifact.manifest, self.session
        arrays = flat_arguments(manifest, self._inputs, args, kwargs)
        for spec, array in zip(manifest.interface.inputs, arrays):
            if not isinstance(array, np.ndarray):
                raise InvalidValueError(
                    f"argument {spec.name!r} must be a numpy array, got {type(array).__name__}"
                )
        interface: Interface = manifest.interface
        if self._sizer:
            interface, *sizes = self._sizer.for_shapes(*(array.shape for array in arrays))
        inputs: list[Any] = [
            _placed(*pair, manifest.alignment) for pair in zip(interface.inputs, arrays)
        ]
        check_updated_arrays(manifest.interface, arrays)
        if self._phased:
            _, written, outputs = self._phased.run(session, sizes[0], inputs, _blank)
        else:
            written = *interface.outputs, *manifest.written[len(interface.outputs) :]
            outputs = list(map(_blank, written))
            with session.lock:
                session.require_open()
                if self._sizer:
                    session.resize(*sizes)
                session.run(inputs, outputs)
            if manifest.checks:
                session.raise_if_failed(outputs.pop())
        for at in manifest.interface.updated:
            if inputs[at].data_ptr() != arrays[at].ctypes.data:
                arrays[at][...] = _logical(interface.inputs[at], inputs[at])
        results = [_logical(spec, memory) for spec, memory in zip(written, outputs)]
        if self._outputs:
            return self._outputs.nest(results)
        return results[0] if len(results) == 1 else tuple(results)


def _blank(spec: TensorSpec) -> HostMemory:
    flat = HostMemory.zeros(spec.nbytes).array.view(numpy_dtype(spec.dtype))
    return HostMemory(flat.reshape(spec.memory_shape))


def _logical(spec: TensorSpec, memory: HostMemory) -> Any:
    return memory.array.transpose(spec.permutation.inverse().axes)


def _placed(spec: TensorSpec, array: Any, alignment: int) -> HostMemory:
    """Check an argument and return its memory, copied unless aligned and in the compiled layout."""
    if (array.shape, array.dtype) != (spec.shape, numpy_dtype(spec.dtype)):
        raise InvalidValueError(
            f"argument {spec.name!r} is {array.dtype} {array.shape}, but the kernel was compiled "
            f"for {spec.dtype} {spec.shape}"
        )
    stored = array.transpose(spec.order)
    if stored.flags.c_contiguous and not stored.ctypes.data % alignment:
        return HostMemory(stored)
    (memory := _blank(spec)).array[...] = stored
    return memory
