"""Defines `Kernel`, a compiled program that is called like a function."""

import operator
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import profiler

from stridewise.core.aliasing import check_updated_arrays
from stridewise.core.artifact import Artifact
from stridewise.core.nesting import flat_arguments
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.files import BUNDLE, MODULE, check_writable
from stridewise.formats.bundle import MODULE_SUFFIX, write_archive
from stridewise.machine import require_memory
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.frontend.model import Model
from stridewise.passes.frontend.references import pack_reference
from stridewise.passes.frontend.trees import Tree, tensors_in
from stridewise.passes.signatures.tensors import as_array, as_tensor, empty, is_expanded
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.device_tensor import DeviceTensor
from stridewise.runtime_bench.devices.gpu.staged import StagedSession
from stridewise.runtime_bench.devices.registry import device_for
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.arguments import (
    Familiar,
    Fitted,
    Parameter,
    check_updated,
    overlap,
    require_dense,
    warn_of_copies,
)
from stridewise.runtime_bench.runtime.loaded import LoadedProgram
from stridewise.runtime_bench.runtime.profiler_names import named_in_profiler
from stridewise.runtime_bench.runtime.sizing import Sizer
from stridewise.runtime_bench.runtime.stages import run_in_stages

_UNNAMED = nullcontext()
_MANY_ARGUMENTS = 8


class Kernel(LoadedProgram):
    """A compiled program that takes and returns torch tensors, or else numpy arrays.

    Shapes are in torch's logical order, whatever the layout in memory. Threads may share a kernel;
    calls take turns. Results carry no autograd history.
    """

    def __init__(
        self, artifact: Artifact, device: str | None = None, model: Model | None = None
    ) -> None:
        super().__init__(artifact, device)
        self.model, self.device = model, device_for(artifact.manifest.target, device)
        interface, self._checks = artifact.manifest.interface, artifact.manifest.checks
        fit, self._updated = partial(Fitted.of, artifact.manifest.alignment), interface.updated
        self._fitted, self._has_warned = fit(interface), False
        self.sizer = Sizer(artifact.manifest, fit) if artifact.manifest.dynamic else None
        self._input_tree = Tree(interface.input_tree) if interface.input_tree else None
        self._output_tree = Tree(interface.output_tree) if interface.output_tree else None
        self._takes_plain_tensors = self.device.is_host and not (
            self.sizer or self._input_tree or self._updated
        )

    def _open(self) -> Session:
        require_memory(sum(output.nbytes for output in self._fitted.outputs), "the results")
        return self.device.open(self.artifact)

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

    def _fresh(self) -> "Kernel":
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
            if arrays:
                check_updated_arrays(self.artifact.manifest.interface, values)
            if out is not None:
                self.run(given, self._destinations(out, fitted), fitted)
                return out
            outputs = self.run(given, None, fitted)
            if arrays:
                outputs = [*map(as_array, outputs)]
                for at in (
                    at for at in self._updated if given[at].data_ptr() != values[at].ctypes.data
                ):
                    values[at][...] = as_array(given[at])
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
        on_device = session.has_own_tensors and DeviceTensor in map(type, given)
        inputs = self._usable(given, fitted, on_device)
        if self._phased:
            outputs = self._in_phases(inputs, fitted)[1]
        else:
            if on_device and not wanted:
                outputs = [cast(Any, session).empty(each.spec) for each in fitted.outputs]
            else:
                outputs = _results_for(fitted.outputs, wanted, inputs, device)
            self._call(session, inputs, outputs, fitted)
        if self._updated:
            _deliver(*([each[at] for at in self._updated] for each in (inputs, given)))
        if wanted:
            _deliver(outputs, wanted)
            return list(wanted)
        if (
            given
            and not on_device
            and given[0] is not inputs[0]
            and (home := _home_of(given)) != device
        ):
            return [output.to(home) for output in outputs]
        return outputs

    def consume(self, given: list[torch.Tensor], fitted: Fitted) -> list[torch.Tensor]:
        """Run the program as `run` does, but empty `given` if that lets memory be freed early."""
        plan = self.artifact.manifest.plan
        is_staged = plan and plan.cuts and not self._phased and self.session.has_stages
        if not (plan and is_staged) or (session := self.session).uses_graphs:
            return self.run(given, None, fitted)
        tensors = dict(enumerate(self._usable(given, fitted, on_device=False)))
        with session.lock, _named(session):
            _prepare(session, fitted)
            given.clear()
            return run_in_stages(session, tensors, fitted)

    def _usable(
        self, given: Sequence[torch.Tensor], fitted: Fitted, on_device: bool
    ) -> Sequence[torch.Tensor]:
        """Return a call's arguments, with a copy of each that the kernel cannot take as it is."""
        if fitted.familiar and fitted.familiar.recognizes(given, bool(self._updated)):
            return given
        session, device = self.session, self.session.torch_device
        if self._updated:
            check_updated(self.artifact.manifest.interface, given)
        if on_device:
            return _resident(session, fitted.inputs, given, device)
        inputs = [p.conform(tensor, device) for p, tensor in zip(fitted.inputs, given)]
        if any(map(operator.is_not, inputs, given)):
            self._has_warned = self._has_warned or warn_of_copies(fitted.inputs, given, device)
        elif len(inputs) >= _MANY_ARGUMENTS:
            fitted.familiar = Familiar(inputs, self.artifact.manifest.alignment)
        return inputs

    def _in_phases(
        self, inputs: Sequence[torch.Tensor], fitted: Fitted
    ) -> tuple[tuple[int, ...], list[torch.Tensor]]:
        assert self._phased
        allocate = partial(empty, device=self.session.torch_device)
        sizes, _, outputs = self._phased.run(self.session, fitted.sizes, inputs, allocate)
        return sizes, outputs

    def sized_for(self, inputs: Sequence[torch.Tensor]) -> "Kernel":
        """Return `at` the sizes of a call on these placed inputs. Finding counts takes a call."""
        fitted = self.fitted_to(inputs)
        if not self.artifact.manifest.interface.counts:
            return self.at(fitted.sizes)
        return self.at(self._fresh()._in_phases([*map(torch.clone, inputs)], fitted)[0])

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
        with session.lock, _named(session):
            _prepare(session, fitted)
            if self._checks:
                failed = torch.empty(1, dtype=torch.int32, device=session.torch_device)
                session.run(inputs, [*outputs, failed])
                session.raise_if_failed(failed)
            else:
                session.run(inputs, outputs)

    def upload(self, *args: Any, **kwargs: Any) -> Any:
        """Return a call's tensor arguments, flattened and placed on the device.

        A call leaves its results where its arguments are, so a call on these transfers nothing.
        """
        placed, session = self.placed(self.checked(args, kwargs)), self.session
        if isinstance(session, StagedSession):
            pairs = zip(self.fitted_to(placed).inputs, placed)
            placed = [session.upload(p.spec, tensor) for p, tensor in pairs]
        return placed[0] if len(placed) == 1 else tuple(placed)

    def checked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Check a call's arguments, and return them flat."""
        return self._checked(self._flat(args, kwargs))[0]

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
        if self.artifact.manifest.interface.counts:
            raise InvalidValueError("out cannot be given, since sizes depend on the data")
        tensors = [parameter.check(value) for parameter, value in zip(fitted.outputs, values)]
        for parameter, tensor in zip(fitted.outputs, tensors):
            if tensor.numel() and is_expanded(tensor):
                raise InvalidValueError(
                    f"{parameter.label} is expanded, so it cannot hold a result"
                )
        return tensors


def with_reference(artifact: Artifact, model: Model | None) -> Artifact:
    """Add the reference results that verify a model's bundle. This runs the model in float64."""
    if model is None:
        return artifact
    try:
        return replace(artifact, reference=pack_reference(model, artifact.manifest.interface))
    except UnsupportedError as error:
        warnings.warn(f"the bundle cannot be verified: {error}", stacklevel=3)
        return artifact


def _named(session: Session) -> AbstractContextManager[None]:
    return named_in_profiler(session) if profiler._is_profiler_enabled else _UNNAMED


def _prepare(session: Session, fitted: Fitted) -> None:
    session.require_open()
    if fitted.sizes:
        session.resize(fitted.sizes, fitted.arena_bytes)


def _resident(
    session: Any, parameters: Sequence[Parameter], given: Sequence[torch.Tensor], host: torch.device
) -> list[torch.Tensor]:
    """Return the arguments of a call that has some `DeviceTensor`s, which stay where they are."""
    return [
        tensor if session.holds(tensor) and p.has_layout(tensor) else p.conform(tensor, host)
        for p, tensor in zip(parameters, given)
    ]


def _results_for(
    parameters: Sequence[Parameter],
    wanted: Sequence[torch.Tensor] | None,
    inputs: Sequence[torch.Tensor],
    device: torch.device,
) -> list[torch.Tensor]:
    """Return the tensors for a call to write: each of `wanted` that it can, and else new ones."""
    if not wanted:
        return [parameter.empty(device) for parameter in parameters]
    outputs: list[torch.Tensor] = []
    for parameter, tensor in zip(parameters, wanted):
        is_free = parameter.fits(tensor, device) and not any(
            overlap(tensor, other) for other in (*inputs, *outputs)
        )
        outputs.append(tensor if is_free else parameter.empty(device))
    return outputs


def _home_of(given: Sequence[torch.Tensor]) -> torch.device:
    """Return the device that results go to. As in torch, a 0-d CPU tensor does not decide it."""
    return next((each for each in given if each.dim() or not each.is_cpu), given[0]).device


def _deliver(outputs: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> None:
    for output, destination in zip(outputs, wanted):
        if output is not destination:
            destination.detach().copy_(output)
    # This lets autograd notice if it had saved one of them for a backward pass.
    torch.autograd.graph.increment_version(wanted)
