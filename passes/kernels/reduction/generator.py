"""The launches of a fold: one, or for large groups their chunks first and then the rest."""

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
from stridewise.passes.ir.terms import Term, operand, substituted, walk, where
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
# A row that is shorter than this leaves vectors and sectors half used.
_SHORT_ROW = 64
_SMALL_GRID = 2**14


class ReductionGenerator(Generator[Reduction, T]):
    family = Reduction

    @abstractmethod
    def loops(self, fold: Reduction) -> Loops:
        """One kernel, for a fold that has been merged."""

    @abstractmethod
    def chunk_size(self, fold: Reduction, forced: bool) -> int | None:
        """How many elements to reduce at a time, unless one kernel does best."""

    def lower(
        self, library: KernelLibrary, fold: Reduction, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        # Its terms may broadcast to more elements than any tensor has.
        for need in guards_to_fit([fold.group_size], 32, "a reduction would be too large"):
            library.require(need)
        results = self._lower(library, fold, operands, outermost=True)
        return list(map(reshaped, results, fold.results))

    def _launch(
        self, library: KernelLibrary, fold: Reduction, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        fold, places = fold.pruned()
        fold = fold.merged()
        return library.launch(
            Launch(fold, fold.dispatch, self.loops(fold)), [operands[at] for at in places]
        )

    def _lower(
        self,
        library: KernelLibrary,
        fold: Reduction,
        operands: Sequence[ir.Value],
        outermost: bool = False,
    ) -> list[ir.Value]:
        fold, places = fold.pruned()
        fold, operands = fold.merged(), [operands[at] for at in places]
        if fold.scans and typical(fold.group_size) > 2 * _SCANNED_CHUNK:
            return self._scan_in_chunks(library, fold, operands)
        if fold.scans or not levels(fold.terms):
            return self._launch(library, fold, operands)
        # Group norm in channels-last sums each channel apart, so that a row is all the channels.
        usual = as_typical(fold)
        by_channel = (
            outermost
            and math.prod(usual.shape) > _SMALL_GRID
            and 1 < usual.spans[-1] < min(_SHORT_ROW, usual.group_size)
            and is_static(fold.spans[-1])
        )
        spans = (*fold.spans[:-1], 1) if by_channel else fold.spans
        size = self.chunk_size(as_typical(replace(fold, spans=spans)), by_channel)
        if size and (spans := chunked(spans, size)) != fold.spans:
            return self._reduce_in_chunks(library, fold, spans, operands)
        return self._launch(library, fold, operands)

    def _reduce_in_chunks(
        self, library: KernelLibrary, fold: Reduction, spans: Shape, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        chunks, totals = _chunks(fold, spans)
        operands = [*operands, *self._launch(library, chunks, operands)]
        early, shared = _ready_after(fold, spans, totals)
        between = [
            dense(
                "statistics",
                [
                    n if span == 1 and a in axes else 1
                    for a, (n, span) in enumerate(zip(fold.shape, spans))
                ],
                term.dtype,
            )
            for term, axes in shared.items()
        ]
        finishing = Reduction(
            f"{fold.label}_totals",
            chunks.parts,
            tuple(n if span != 1 else 1 for n, span in zip(chunks.parts, fold.spans)),
            (*fold.operands, *chunks.results),
            (*(fold.results[n] for n in early), *between),
            substituted([*(fold.terms[n] for n in early), *shared], totals),
        )
        finished = self._lower(library, finishing, operands)
        results = dict(zip(early, finished))
        if late := [n for n in range(len(fold.terms)) if n not in early]:
            stored = {
                term: operand(len(fold.operands) + n, term.dtype) for n, term in enumerate(shared)
            }
            terms = substituted([fold.terms[n] for n in late], stored)
            spans = fold.spans if levels(terms) else (1,) * len(spans)
            rest = Reduction(
                fold.label,
                fold.shape,
                spans,
                (*fold.operands, *between),
                tuple(fold.results[n] for n in late),
                terms,
            )
            given = [*operands[: len(fold.operands)], *finished[len(early) :]]
            results |= zip(late, self._lower(library, rest, given))
        return [results[n] for n in range(len(fold.terms))]

    def _scan_in_chunks(
        self, library: KernelLibrary, fold: Reduction, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        (scan,), fine = fold.scans, replace(fold, spans=chunked(fold.spans, _SCANNED_CHUNK))
        (element, start), each = scan.args, (dense("chunks", fine.parts, scan.dtype),)
        totals = replace(
            fine, label=f"{fold.label}_chunks", results=each, terms=(_total_for(scan),)
        )
        stored, specs = operand(len(operands), scan.dtype), fold.operands + each
        spans = tuple(n if span != 1 else 1 for n, span in zip(fine.parts, fold.spans))
        earlier = Reduction(
            f"{fold.label}_starts",
            fine.parts,
            spans,
            specs,
            each,
            (Term(scan.op, scan.dtype, (stored, start), 1),),
        )
        starts = self._lower(
            library, earlier, [*operands, *self._launch(library, totals, operands)]
        )
        terms = substituted(
            fold.terms, {scan: Term(scan.op, scan.dtype, (element, stored), scan.number)}
        )
        return self._launch(
            library, replace(fine, operands=specs, terms=terms), [*operands, *starts]
        )


def _total_for(scan: Term) -> Term:
    """Of a chunk. The leading bits of its floats are added apart, where no sum of them rounds."""
    element = scan.args[0]
    if scan.op != "cumsum" or not scan.is_float:
        return element.apply(SCANS[scan.op])
    largest = abs(element).apply("max")
    shift = where(largest < 2.0**100, largest * (4 * _SCANNED_CHUNK), 0)
    leading = where(shift > 0, element + shift - shift, 0)
    return leading.apply("sum") + (element - leading).apply("sum")


def chunked(spans: Shape, most: int) -> Shape:
    """About `most` elements, from the innermost axes. A row is cut between whole vectors."""
    cut: list[int] = []
    for whole in reversed(spans):
        span = typical(whole)
        even = ceil_div(span, ceil_div(span, most))
        cut.append(
            whole if even == span else even if cut else round_up(even, min(_SHORT_ROW, most))
        )
        most = most // span or 1
    return tuple(reversed(cut))


def _chunks(fold: Reduction, spans: Shape) -> tuple[Reduction, dict[Term, Term]]:
    """The first pass over each chunk, and each of its reductions in terms of what that stores."""
    partials: dict[Term, Term] = {}

    def stored(term: Term) -> Term:
        return partials.setdefault(term, operand(len(fold.operands) + len(partials), term.dtype))

    totals = {}
    for term in levels(fold.terms)[0]:
        if term.op == M2:
            # Chan's rule: the spread within the chunks, and that of their means.
            sums, counts = stored(term.args[0].apply("sum")), stored(count(term.dtype))
            apart = sums / counts - sums.apply("sum") / fold.group_size
            totals[term] = (stored(term) + counts * apart * apart).apply("sum")
        else:
            totals[term] = stored(term).apply(term.op)
    chunks = replace(fold, label=f"{fold.label}_chunks", spans=spans, terms=tuple(partials))
    return replace(
        chunks, results=tuple(dense("chunks", chunks.parts, t.dtype) for t in partials)
    ), totals


def _ready_after(
    fold: Reduction, spans: Shape, totals: Mapping[Term, Term]
) -> tuple[list[int], dict[Term, set[int]]]:
    """The results that need no further pass, and the terms that the others take over, with axes."""
    chunks, kept = replace(fold, spans=spans), {a for a, span in enumerate(fold.spans) if span == 1}
    axes: dict[Term, set[int]] = {}
    derived = set(totals)
    for term in walk(fold.terms, totals.__contains__):
        if term in totals:
            axes[term] = kept | {len(spans) - 1}
        elif term.op == "operand":
            if not chunks.varies(spec := fold.operands[term.number]):
                axes[term] = {axis for axis, size in enumerate(spec.shape) if size != 1}
        elif term.op not in ("position", *REDUCTIONS) and all(arg in axes for arg in term.args):
            axes[term] = set().union(*(axes[arg] for arg in term.args))
            derived |= set() if derived.isdisjoint(term.args) else {term}
    early = [
        n
        for n, term in enumerate(fold.terms)
        if term in axes and not chunks.varies(fold.results[n])
    ]
    late = walk((term for n, term in enumerate(fold.terms) if n not in early), derived.__contains__)
    return early, {term: axes[term] for term in late if term in derived}
