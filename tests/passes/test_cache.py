import pytest
import torch
from support.checks import assert_matches_float64, run_python
from torch import nn

import stridewise as sw
from stridewise.passes.cache import cached
from stridewise.passes.compiler import driver, kernels

SIGNATURE = sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3), padding=1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    return tmp_path / "binaries"


def test_a_second_compile_builds_nothing(cache, monkeypatch):
    sw.compile(SIGNATURE)
    monkeypatch.setattr(driver, "_lower", lambda *_, **__: pytest.fail("compiled again"))
    assert_matches_float64(SIGNATURE)


def test_problems_that_look_alike_get_their_own_entries(cache):
    transposed = sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3), padding=1, transposed=True)
    assert_matches_float64(SIGNATURE)
    assert_matches_float64(transposed)
    sw.compile(SIGNATURE, target="cpu:x86-64-v2")
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:99] + bytes(50) + b[149:]]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    sw.compile(SIGNATURE)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert_matches_float64(SIGNATURE)
    assert sw.load(entry).name == SIGNATURE.name


def test_four_processes_fill_one_cache(cache):
    done = run_python("""
import multiprocessing, stridewise as sw
signature = sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3))
sw.export(signature)
forking = multiprocessing.get_context("fork")
children = [forking.Process(target=sw.compile, args=[signature]) for _ in range(4)]
for child in children:
    child.start()
print([child.join() or child.exitcode for child in children])
""")
    assert done.stdout.strip() == "[0, 0, 0, 0]", done.stderr
    (entry,) = cache.iterdir()
    assert_matches_float64(sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3)), sw.load(entry))


def test_a_cache_over_its_limit_loses_its_oldest_entry(cache, monkeypatch):
    artifact = sw.compile(SIGNATURE).artifact
    (first,) = cache.iterdir()
    monkeypatch.setenv("STRIDEWISE_CACHE_SIZE", str(first.stat().st_size * 3 // 2))
    cached("f" * 64, lambda: artifact)
    assert [entry.stem for entry in cache.iterdir()] == ["f" * 64]


def test_only_kernels_that_are_new_are_compiled(cache, monkeypatch):
    built, compile_batch = [], kernels._compile
    monkeypatch.setattr(
        kernels, "_compile", lambda *args: built.extend(found := compile_batch(*args)) or found
    )

    def kernels_built_for(*activations):
        layers = (nn.Sequential(nn.Linear(8, 8), each()) for each in activations)
        model, x = nn.Sequential(*layers), torch.randn(2, 8)
        built.clear()
        torch.testing.assert_close(sw.compile(model, (x,))(x), model(x))
        return [name for name in built if name.startswith("matmul")]

    assert len(kernels_built_for(nn.ReLU, nn.ReLU, nn.SiLU)) == 2
    assert not kernels_built_for(nn.ReLU, nn.ReLU, nn.SiLU)
    assert len(kernels_built_for(nn.ReLU, nn.Sigmoid, nn.SiLU)) == 1
    for piece in (cache.parent / "pieces").iterdir():
        piece.write_bytes(piece.read_bytes()[:-9])
    assert len(kernels_built_for(nn.SiLU, nn.ReLU)) == 2


def test_weights_are_not_in_the_ir_or_the_binary(cache):
    model, x = nn.Linear(512, 512), torch.randn(2, 512)
    artifact = sw.compile(model, (x,)).artifact
    assert len(artifact.source) + len(artifact.binary) < model.weight.nbytes / 10
