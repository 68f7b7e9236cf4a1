import io

import pytest

from stridewise.runtime_bench.workloads.reading import read_stream


@pytest.fixture(scope="session")
def read():
    """Reads text or bytes as the file `f`."""

    def read(content):
        data = content.encode() if isinstance(content, str) else content
        return read_stream(io.BytesIO(data), "f")

    return read


@pytest.fixture(scope="session")
def only(read):
    """The signature of a file that holds one case and nothing wrong."""

    def only(content):
        workload = read(content)
        assert (workload.errors, workload.skipped) == ([], [])
        (case,) = workload.cases
        return case.signature

    return only
