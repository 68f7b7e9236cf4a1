"""Defines `Kernel`, a compiled program that is called like a function."""

import os
import threading
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.autograd import profiler

from stridewise.core.artifact import Artifact, Dispatch
from stridewise.core.nesting import flat_arguments
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.files import BUNDLE, MODULE, check_writable
from stridewise.forks import keep_to_one_thread_if_forked, released_by_fork
from stridewise.formats.bundle import MODULE_SUFFIX, write_archive
from stridewise.machine import require_memory
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.frontend.model import Model
from stridewise.passes.frontend.references import pack_reference
from stridewise.passes.frontend.trees import Tree, tensors_in
from stridewise.passes.signatures.tensors import as_array, as_tensor, is_expanded
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.device_tensor import DeviceTensor
from stridewise.runtime_bench.devices.gpu.staged import StagedSession
from stridewise.runtime_bench.devices.registry import device_for
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.arguments import Fitted, Parameter, overlap, require_dense
from stridewise.runtime_bench.runtime.profiler_names import named_in_profiler
from stridewise.runtime_bench.runtime.sizing import Sizer

_UNNAMED = nullcontext()
_opening = released_by_fork(threading.Lock())


class Kernel:
    """A compiled program that takes and returns torch tensors, or else numpy arrays.

    Shapes are in torch's logical order, whatever the layout in memory. Threads may share a kernel;
    calls take turns. Results carry no autograd history.
    """

    def __init__(
        self, artifact: Artifact, device: str | None = None, model: Model | None = None
    ) -> None:
        self.artifact, self.model, self._uri = artifact, model, device
        self.device = device_for(artifact.manifest.target, device)
        self._session: Session | None = None
        interface, self._checks = artifact.manifest.interface, artifact.manifest.checks
        self._fitted = Fitted.of(interface)
        self.sizer = Sizer(artifact.manifest, Fitted.of) if artifact.manifest.dynamic else None
        self._input_tree = Tree(interface.input_tree) if interface.input_tree else None
        self._output_tree = Tree(interface.output_tree) if interface.output_tree else None
        self._takes_plain_tensors = self.device.is_host and not (self.sizer or self._input_tree)

    @property
    def name(self) -> str:
        """The name of the compiled program."""
        return self.artifact.manifest.name

    @property
    def target(self) -> str:
        """The name of the target that the program was compiled for."""
        return self.artifact.manifest.target.name

    @property
    def dispatches(self) -> list[Dispatch]:
        """The launches of one call, in order."""
        return list(self.artifact.manifest.dispatches)

    @property
    def session(self) -> Session:
        """The loaded binary.

        It loads on first use, so a kernel for an absent device can be saved.
        """
        keep_to_one_thread_if_forked()
        if self._session is None:
            require_memory(sum(output.nbytes for output in self._fitted.outputs), "the results")
            with _opening:
                self._session = self._session or self.device.open(self.artifact)
        return self._session

    @cached_property
    def clock(self) -> Clock[Any]:
        """The clock that times this kernel on its device."""
        return self.device.clock(self.session)

    def save(self, path: str | os.PathLike[str], *, strip: bool = False) -> None:
        """Write a bundle, which `stridewise.load` runs without the compiler, or a plain `.vmfb`.

        `strip` leaves out the IR, the examples and the reference results.
        """
        is_plain = (path := Path(path)).suffix.lower() == MODULE_SUFFIX
        check_writable(path, MODULE if is_plain else BUNDLE)
        if is_plain:
            require_compiler("writing a .vmfb")
            from stridewise.passes.compiler.driver import write_plain_module

            write_plain_module(path, self.artifact)
        else:
            whole = self.artifact.stripped() if strip else with_reference(self.artifact, self.model)
            write_archive(path, [whole])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the kernel without its torch module, whose class the reader may not have."""
        return Kernel, (self.artifact, self._uri)

    def __deepcopy__(self, memo: object) -> "Kernel":
        """Return a kernel that shares the immutable artifact, and loads a session of its own."""
        return Kernel(self.artifact, self._uri, self.model)

    def at(self, sizes: Sequence[int]) -> "Kernel":
        """Return a kernel whose example has these dynamic sizes, for `dispatches` and `clock`."""
        manifest = self.artifact.manifest.at(sizes)
        return Kernel(replace(self.artifact, manifest=manifest), self._uri, self.model)

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None and not kwargs and self._are_ready(args):
            session, fitted = self.session, self._fitted
            outputs = [parameter.empty(session.torch_device) for parameter in fitted.outputs]
            self._call(session, args, outputs, fitted)
        else:
            values = self._flat(args, kwargs)
            arrays = bool(values) and all(isinstance(value, np.ndarray) for value in values)
            given, fitted = self._checked([*map(as_tensor, values)] if arrays else values)
            if out is not None:
                self.run(given, self._destinations(out, fitted), fitted)
                return out
            outputs = self.run(given, None, fitted)
            outputs = [*map(as_array, outputs)] if arrays else outputs
        if self._output_tree:
            return self._output_tree.nest(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _are_ready(self, args: tuple[Any, ...]) -> bool:
        wanted = self._fitted.inputs
        return (
            self._takes_plain_tensors
            and len(args) == len(wanted)
            and all(map(Parameter.is_ready, wanted, args))
        )

    def run(
        self,
        given: Sequence[torch.Tensor],
        wanted: Sequence[torch.Tensor] | None = None,
        fitted: Fitted | None = None,
    ) -> list[torch.Tensor]:
        """Run the program on flat lists of tensors, whose shapes and dtypes are known to be right.

        The results are written to `wanted`, if it is given.
        """
        session, fitted = self.session, fitted or self.fitted_to(given)
        device = session.torch_device
        if session.has_own_tensors and not wanted and DeviceTensor in map(type, given):
            return self._run_on_device(session, given, fitted)
        inputs = [p.conform(tensor, device) for p, tensor in zip(fitted.inputs, given)]
        outputs: list[torch.Tensor] = []
        for position, parameter in enumerate(fitted.outputs):
            if (
                wanted
                and parameter.fits(wanted[position], device)
                and not any(overlap(wanted[position], other) for other in (*inputs, *outputs))
            ):
                outputs.append(wanted[position])
            else:
                outputs.append(parameter.empty(device))
        self._call(session, inputs, outputs, fitted)
        if wanted:
            _deliver(outputs, wanted)
            return list(wanted)
        if given and given[0] is not inputs[0] and (home := _home_of(given)) != device:
            return [output.to(home) for output in outputs]
        return outputs

    def fitted_to(self, given: Sequence[Any]) -> Fitted:
        """Return the parameters at the dynamic sizes that the shapes of `given` imply."""
        if not self.sizer:
            return self._fitted
        labels = (parameter.label for parameter in self._fitted.inputs)
        return self.sizer.for_shapes(*(require_dense(*each).shape for each in zip(labels, given)))

    def _call(
        self,
        session: Session,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        fitted: Fitted,
    ) -> None:
        with (
            session.lock,
            named_in_profiler(session) if profiler._is_profiler_enabled else _UNNAMED,
        ):
            session.require_open()
            if fitted.sizes:
                session.resize(fitted.sizes, fitted.arena_bytes)
            if self._checks:
                failed = torch.empty(1, dtype=torch.int32, device=session.torch_device)
                session.run(inputs, [*outputs, failed])
                session.raise_if_failed(failed)
            else:
                session.run(inputs, outputs)

    def _run_on_device(
        self, session: Any, given: Sequence[torch.Tensor], fitted: Fitted
    ) -> list[torch.Tensor]:
        inputs = [
            tensor
            if session.holds(tensor) and parameter.has_layout(tensor)
            else parameter.conform(tensor, session.torch_device)
            for parameter, tensor in zip(fitted.inputs, given)
        ]
        outputs = [session.empty(parameter.spec) for parameter in fitted.outputs]
        self._call(session, inputs, outputs, fitted)
        return outputs

    def upload(self, *args: Any, **kwargs: Any) -> Any:
        """Return a call's tensor arguments, flattened and placed on the device.

        A call leaves its results where its arguments are, so a call on these transfers nothing.
        """
        placed, session = self.conformed(args, kwargs), self.session
        if isinstance(session, StagedSession):
            pairs = zip(self.fitted_to(placed).inputs, placed)
            placed = [session.upload(p.spec, tensor) for p, tensor in pairs]
        return placed[0] if len(placed) == 1 else tuple(placed)

    def conformed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Check a call's arguments, and return them flat and in the compiled layouts."""
        return self.placed(self._checked(self._flat(args, kwargs))[0])

    def placed(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return flat arguments, copying any that are on another device or in another layout."""
        device = self.session.torch_device
        return [p.conform(tensor, device) for p, tensor in zip(self.fitted_to(given).inputs, given)]

    def _flat(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        return flat_arguments(self.artifact.manifest, self._input_tree, args, kwargs)

    def _checked(self, values: Sequence[Any]) -> tuple[list[torch.Tensor], Fitted]:
        fitted = self.fitted_to(values)
        return [p.check(value) for p, value in zip(fitted.inputs, values)], fitted

    def _destinations(self, out: Any, fitted: Fitted) -> list[torch.Tensor]:
        values = [out] if isinstance(out, torch.Tensor) else tensors_in(out)
        if len(values) != len(fitted.outputs):
            raise InvalidValueError(
                f"out must hold {len(fitted.outputs)} tensors, got {len(values)}"
            )
        tensors = [parameter.check(value) for parameter, value in zip(fitted.outputs, values)]
        for parameter, tensor in zip(fitted.outputs, tensors):
            if tensor.numel() and is_expanded(tensor):
                raise InvalidValueError(
                    f"{parameter.label} is expanded, so it cannot hold a result"
                )
        return tensors

    def __repr__(self) -> str:
        return f"<Kernel {self.name} for {self.target}>"


def with_reference(artifact: Artifact, model: Model | None) -> Artifact:
    """Add the reference results that verify a model's bundle. This runs the model in float64."""
    if model is None:
        return artifact
    try:
        return replace(artifact, reference=pack_reference(model, artifact.manifest.interface))
    except UnsupportedError as error:
        warnings.warn(f"the bundle cannot be verified: {error}", stacklevel=3)
        return artifact


def _home_of(given: Sequence[torch.Tensor]) -> torch.device:
    """Return the device that results go to. As in torch, a 0-d CPU tensor does not decide it."""
    return next((each for each in given if each.dim() or not each.is_cpu), given[0]).device


def _deliver(outputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> None:
    for output, destination in zip(outputs, wanted):
        if output is destination:
            # This lets autograd notice if it had saved this tensor for a backward pass.
            torch.autograd.graph.increment_version(destination)
        else:
            destination.detach().copy_(output)
