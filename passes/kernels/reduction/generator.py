"""Splits a reduction into launches: one, or up to three stages where its groups are large.

A large group is cut into *chunks*. The first stage reduces each chunk, and the second combines
those partial results, with Chan's rule for M2. A third computes any results that have a value for
each element, such as a norm's output. A long scan likewise totals each chunk, scans the totals, and
then scans each chunk from its start.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.artifact import guards_to_fit
from stridewise.core.sizes import as_typical, is_static, typical
from stridewise.core.spec import dense
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, reshaped
from stridewise.passes.ir.terms import Term, maximum, operand, substituted, walk, where
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.reduction.problem import (
    M2,
    REDUCTIONS,
    SCANS,
    Reduction,
    Shape,
    count,
    levels,
)

_SCANNED_CHUNK = 512
# A row that is shorter than this leaves vectors and memory sectors partly unused.
_SHORT_ROW = 64
_SMALL_GRID = 2**14


class ReductionGenerator(Generator[Reduction, T]):
    """The base of each backend's reduction generator, which supplies loops and chunk sizes."""

    family = Reduction

    @abstractmethod
    def loops(self, problem: Reduction) -> Loops:
        """Return the body of one kernel, for a problem whose axes have been merged."""

    @abstractmethod
    def chunk_size(self, problem: Reduction, forced: bool) -> int | None:
        """Return how many elements to reduce in a chunk, or None if one kernel does best.

        With `forced`, the caller has already decided to use chunks.
        """

    def lower(
        self, library: KernelLibrary, problem: Reduction, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        # Its terms may broadcast to more elements than any tensor has.
        for guard in guards_to_fit([problem.group_size], 32, "a reduction would be too large"):
            library.require(guard)
        results = self._lower(library, problem, operands, outermost=True)
        return list(map(reshaped, results, problem.results))

    def _launch(
        self, library: KernelLibrary, problem: Reduction, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        problem, places = problem.pruned()
        problem = problem.merged()
        kernel = Launch(problem, problem.dispatch, self.loops(problem))
        return library.launch(kernel, [operands[at] for at in places])

    def _lower(
        self,
        library: KernelLibrary,
        problem: Reduction,
        operands: Sequence[ir.Value],
        outermost: bool = False,
    ) -> list[ir.Value]:
        problem, places = problem.pruned()
        problem, operands = problem.merged(), [operands[at] for at in places]
        if problem.scans and typical(problem.group_size) > 2 * _SCANNED_CHUNK:
            return self._scan_in_chunks(library, problem, operands)
        if problem.scans or not levels(problem.terms):
            return self._launch(library, problem, operands)
        # Group norm in channels-last sums each channel apart, so that a row is all the channels.
        usual = as_typical(problem)
        by_channel = (
            outermost
            and math.prod(usual.shape) > _SMALL_GRID
            and 1 < usual.spans[-1] < min(_SHORT_ROW, usual.group_size)
            and is_static(problem.spans[-1])
        )
        spans = (*problem.spans[:-1], 1) if by_channel else problem.spans
        size = self.chunk_size(as_typical(replace(problem, spans=spans)), by_channel)
        if size and (spans := chunked(spans, size)) != problem.spans:
            return self._reduce_in_chunks(library, problem, spans, operands)
        return self._launch(library, problem, operands)

    def _reduce_in_chunks(
        self, library: KernelLibrary, problem: Reduction, spans: Shape, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        chunks = replace(problem, label=f"{problem.label}_chunks", spans=spans)
        terms = tuple(partials_of(problem)[0])
        results = tuple(dense("chunks", chunks.parts, term.dtype) for term in terms)
        partials = self._launch(library, replace(chunks, terms=terms, results=results), operands)
        return self.finish(library, problem, spans, chunks.parts, [*operands, *partials])

    def finish(
        self,
        library: KernelLibrary,
        problem: Reduction,
        spans: Shape,
        parts: Shape,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """Emit the stages after the first, which has reduced `parts` chunks of about `spans`.

        The problem's operands are followed by a tensor for each term of `partials_of`.
        """
        partials, totals = partials_of(problem)
        early, shared = _ready_after(problem, spans, totals)
        kept = [n if span == 1 else 1 for n, span in zip(problem.shape, spans)]
        between = [
            dense("statistics", [n if a in axes else 1 for a, n in enumerate(kept)], term.dtype)
            for term, axes in shared.items()
        ]
        finishing = Reduction(
            f"{problem.label}_totals",
            parts,
            tuple(n if span != 1 else 1 for n, span in zip(parts, problem.spans)),
            (*problem.operands, *(dense("chunks", parts, term.dtype) for term in partials)),
            (*(problem.results[n] for n in early), *between),
            substituted([*(problem.terms[n] for n in early), *shared], totals),
        )
        finished = self._lower(library, finishing, operands)
        results = dict(zip(early, finished))
        if late := [n for n in range(len(problem.terms)) if n not in early]:
            stored = {t: operand(n, t.dtype) for n, t in enumerate(shared, len(problem.operands))}
            terms = substituted([problem.terms[n] for n in late], stored)
            spans = problem.spans if levels(terms) else (1,) * len(spans)
            inputs, outputs = (*problem.operands, *between), tuple(problem.results[n] for n in late)
            rest = replace(problem, spans=spans, operands=inputs, results=outputs, terms=terms)
            given = [*operands[: len(problem.operands)], *finished[len(early) :]]
            results |= zip(late, self._lower(library, rest, given))
        return [results[n] for n in range(len(problem.terms))]

    def _scan_in_chunks(
        self, library: KernelLibrary, problem: Reduction, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        (scan,), fine = (
            problem.scans,
            replace(problem, spans=chunked(problem.spans, _SCANNED_CHUNK)),
        )
        (element, start), each = scan.args, (dense("chunks", fine.parts, scan.dtype),)
        first = replace(
            fine, label=f"{problem.label}_chunks", results=each, terms=(_total_for(scan),)
        )
        totals = self._launch(library, first, operands)

        stored, specs = operand(len(operands), scan.dtype), problem.operands + each
        spans = tuple(n if span != 1 else 1 for n, span in zip(fine.parts, problem.spans))
        exclusive = Term(scan.op, scan.dtype, (stored, start), 1)
        second = Reduction(f"{problem.label}_starts", fine.parts, spans, specs, each, (exclusive,))
        starts = self._lower(library, second, [*operands, *totals])

        terms = substituted(problem.terms, {scan: scan.with_args((element, stored))})
        third = replace(fine, operands=specs, terms=terms)
        return self._launch(library, third, [*operands, *starts])


def _total_for(scan: Term) -> Term:
    """Return the term for a chunk's total under this scan.

    A sum of floats adds their leading bits separately, because no sum of those rounds.
    """
    element = scan.args[0]
    if scan.op != "cumsum" or not scan.is_float:
        return element.apply(SCANS[scan.op])
    largest = abs(element).apply("max")
    shift = where(largest < 2.0**100, largest * (4 * _SCANNED_CHUNK), 0)
    leading = where(shift > 0, element + shift - shift, 0)
    return leading.apply("sum") + (element - leading).apply("sum")


def chunked(spans: Shape, most: int) -> Shape:
    """Return the spans of a chunk of about `most` elements, filled from the innermost axis.

    A row is cut only between whole vectors.
    """
    cut: list[int] = []
    for whole in reversed(spans):
        span = typical(whole)
        even = ceil_div(span, ceil_div(span, most))
        size = whole if even == span else even if cut else round_up(even, min(_SHORT_ROW, most))
        cut.append(size)
        most = most // span or 1
    return tuple(reversed(cut))


def partials_of(problem: Reduction) -> tuple[list[Term], dict[Term, Term]]:
    """Return what the first stage stores of each chunk, and the reductions in terms of that."""
    partials: dict[Term, Term] = {}

    def stored(term: Term) -> Term:
        return partials.setdefault(term, operand(len(problem.operands) + len(partials), term.dtype))

    totals = {}
    for term in levels(problem.terms)[0]:
        if term.op == M2:
            # Chan's rule: M2 = sum(M2_i + n_i * (mean_i - mean)^2) over the chunks i.
            sums, counts = stored(term.args[0].apply("sum")), stored(count(term.dtype))
            apart = sums / maximum(counts, 1) - sums.apply("sum") / problem.group_size
            totals[term] = (stored(term) + counts * apart * apart).apply("sum")
        else:
            totals[term] = stored(term).apply(term.op)
    return list(partials), totals


def _ready_after(
    problem: Reduction, spans: Shape, totals: Mapping[Term, Term]
) -> tuple[list[int], dict[Term, set[int]]]:
    """Work out what the second stage can compute without another pass over the elements.

    Return the numbers of those results, and the terms that it stores for the other results, each
    with the axes along which it varies.
    """
    chunks, kept = (
        replace(problem, spans=spans),
        {a for a, span in enumerate(problem.spans) if span == 1},
    )
    axes: dict[Term, set[int]] = {}
    derived = set(totals)
    for term in walk(problem.terms, totals.__contains__):
        if term in totals:
            axes[term] = kept | {len(spans) - 1}
        elif term.op == "operand":
            if not chunks.varies(spec := problem.operands[term.number]):
                axes[term] = {axis for axis, size in enumerate(spec.shape) if size != 1}
        elif term.op not in ("position", *REDUCTIONS) and all(arg in axes for arg in term.args):
            axes[term] = set().union(*(axes[arg] for arg in term.args))
            derived |= set() if derived.isdisjoint(term.args) else {term}
    numbered = list(enumerate(problem.terms))
    early = [n for n, term in numbered if term in axes and not chunks.varies(problem.results[n])]
    late = walk((term for n, term in numbered if n not in early), derived.__contains__)
    return early, {term: axes[term] for term in late if term in derived}
