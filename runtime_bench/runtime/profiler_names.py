"""Shows a call and its CPU kernels as ranges in torch.profiler. A GPU's driver reports its own."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from torch._C._profiler import _RecordFunctionFast as Range

from stridewise.runtime_bench.devices.cpu.session import CpuSession
from stridewise.runtime_bench.devices.session import Session


@contextmanager
def named_in_profiler(session: Session) -> Iterator[None]:
    """Record a range for the call in this context, and on a CPU one for each of its kernels."""
    manifest = session.manifest
    with Range(f"stridewise::{manifest.name}"):
        if not isinstance(session, CpuSession):
            yield
            return
        names = [each.name for each in manifest.dispatches if each.name in manifest.symbols]
        edges = _edges(names)
        with closing(edges), session.pool.signalling(len(names), lambda: next(edges, None)):
            yield


def _edges(names: Sequence[str]) -> Generator[None, None, None]:
    """Open and close a range for each name in turn, one action for each `next`."""
    for name in names:
        with Range(f"stridewise::{name}"):
            yield
        yield
