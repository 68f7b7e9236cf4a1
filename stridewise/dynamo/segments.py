"""Compiles the segments of a graph, and finds what to leave out of one that fails."""

import logging
from collections.abc import Sequence, Set

import torch
from torch import fx

from stridewise.core.artifact import Artifact, Interface
from stridewise.core.sizes import DynamicShapeError
from stridewise.dynamo.fallback import (
    NO_FALLBACK,
    computes_nothing,
    obstacle,
    reason_for,
    report,
    subject_of,
)
from stridewise.dynamo.nodes import aten, form_of, is_item, is_view, is_write, producer_of
from stridewise.dynamo.partition import Partition, Segment
from stridewise.dynamo.scalars import is_host_arithmetic
from stridewise.dynamo.settings import BackendSettings
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.frontend.graphs import export_nodes
from stridewise.passes.frontend.program import Program
from stridewise.passes.frontend.symbolic import Symbols
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.tuning.programs import tune_program

# These views reinterpret storage, whereas a compiled program has only values.
_VIEWS_OF_STORAGE = (aten.as_strided.default, aten.view.dtype)

_log = logging.getLogger("stridewise")

Step = fx.Node | tuple[Segment, Artifact]


class SegmentCompiler:
    """Partitions one graph and compiles its segments, leaving to torch the ops that fail."""

    def __init__(
        self,
        name: str,
        graph: fx.Graph,
        home: torch.device,
        settings: BackendSettings,
        symbols: Symbols,
        frozen: Set[fx.Node],
    ) -> None:
        self._name, self._home, self._settings, self._symbols = name, home, settings, symbols
        self._device = settings.device_for(home)
        self._target = find_target(settings.target, self._device)
        self._partition = Partition(graph)
        self._options = settings.options_for(self._target)
        self._outcomes: dict[Segment, Artifact | Exception] = {}
        self._frozen = frozen
        # The reason for each warning of a fallback, by its subject.
        self.fallbacks: dict[str, str] = {}

    def steps(self) -> list[Step]:
        """Return what to run, in order: single ops for torch, and segments with their binaries."""
        self._set_aside_known_cases()
        while True:
            steps: list[Step] = []
            for step in self._partition.steps():
                if isinstance(step, fx.Node):
                    steps.append(step)
                elif isinstance(artifact := self._attempt(step), Artifact):
                    steps.append((self._partition.segment(step), artifact))
                else:
                    self._work_around(step)
                    break
            else:
                taken = {w for step in steps if isinstance(step, tuple) for w in step[0].writes}
                return steps + [node for node in self._partition.writes if node not in taken]

    def _set_aside_known_cases(self) -> None:
        for node in self._partition.graph.nodes:
            if node.op != "call_function" or is_item(node) or is_write(node):
                continue
            reason = obstacle(node, self._home)
            if is_view(node):
                if reason or node.target in _VIEWS_OF_STORAGE or computes_nothing(node):
                    self._partition.in_torch.add(node)
            elif computes_nothing(node) or is_host_arithmetic(node, self._home):
                self._partition.in_torch.add(node)
            elif reason:
                self._fall_back(node, reason)

    def _fall_back(self, node: fx.Node, reason: str) -> None:
        report(subject := subject_of(node), reason, self._settings.strict)
        self.fallbacks[subject] = reason
        self._partition.in_torch.add(node)

    def _attempt(self, ops: Sequence[fx.Node]) -> Artifact | Exception:
        """Compile these ops as a segment, once, and return the artifact or the error."""
        segment = self._partition.segment(ops)
        if segment not in self._outcomes:
            options = self._options
            try:
                program = self._export(segment)
                if budget := self._settings.tune:
                    tune_program(program, self._target, options, self._device, budget, again=False)
                artifact = compile_program(program, self._target, options)
                tuned = [d.tuned for d in artifact.manifest.dispatches if d.schedule]
                _log.info("%s: %d of %d schedules are tuned", self._name, sum(tuned), len(tuned))
                self._outcomes[segment] = artifact
            except (*NO_FALLBACK, DynamicShapeError):
                raise
            except Exception as error:  # A bug of ours must not stop the user's model either.
                _log.debug(
                    "%s: %d ops do not compile together", self._name, len(ops), exc_info=True
                )
                self._outcomes[segment] = error
        return self._outcomes[segment]

    def _export(self, segment: Segment) -> Program:
        """Return a segment's program, in which the frozen inputs are weights under their names."""
        inputs = [node for node in segment.inputs if node not in self._frozen]
        weights = {node: node.meta["val"] for node in segment.inputs if node in self._frozen}
        pairs = [write.all_input_nodes for write in segment.writes]
        given, made = (
            tuple(self._symbols.spec(node.name, node.meta["val"]) for node in side)
            for side in (inputs, segment.outputs)
        )
        updated = tuple(inputs.index(old) for old, _ in pairs)
        interface = Interface(given, made, updated=updated, donated=self._name == "backward")
        outputs = *segment.outputs, *(new for _, new in pairs)
        return export_nodes(
            self._name, segment.nodes, inputs, outputs, self._symbols, weights, interface
        )

    def _work_around(self, ops: Sequence[fx.Node]) -> None:
        """Bisect ops that fail to compile, and change the partition so as to avoid the cause."""
        if len(ops) == 1:
            self._blame(ops[0])
            return
        halves = ops[: len(ops) // 2], ops[len(ops) // 2 :]
        for half in halves:
            if not isinstance(self._attempt(half), Artifact):
                self._work_around(half)
                return
        self._partition.cuts.add(halves[1][0])

    def _blame(self, op: fx.Node) -> None:
        """Leave to torch the views that a failing op reads, or else the op and all like it."""
        partition = self._partition
        # The fault may lie in a view that the op reads, and torch can take a view at no cost.
        views = {producer_of(node) for node in op.all_input_nodes if partition.floats(node)}
        partition.in_torch |= views
        outcome = self._attempt([op])
        if isinstance(outcome, Artifact):
            return
        partition.in_torch -= views
        # Models repeat their layers, and each would take another search.
        for node in partition.graph.find_nodes(op="call_function", target=op.target):
            if form_of(node) == form_of(op):
                self._fall_back(node, reason_for(outcome))
