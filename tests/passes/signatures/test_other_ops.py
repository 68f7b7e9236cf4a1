import json
from dataclasses import replace

import pytest
import torch

import stridewise as sw
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.runtime_bench.measure.jobs import Job, Settings
from stridewise.runtime_bench.measure.running import run_job
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import CaseResult, Environment
from stridewise.runtime_bench.workloads.miopen_writer import driver_command
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.tui.commands import Command

IMAGES = (2, 3, 4, 5)
COMMANDS = {
    "layernorm -X 2x3x4x5,NHWC -o 2 -m 1": sw.LayerNormSignature(IMAGES, (4, 5), layout="NHWC"),
    "layernormfp16 -X 3x8 -o 1 -m 1 -F 2": sw.LayerNormSignature(
        (3, 8), 8, dtype=torch.float16, direction="backward"
    ),
    "bnorm -n 2 -H 4 -W 5 -m 1 -r 1 -L NHWC": sw.BatchNormSignature(
        IMAGES, track_running_stats=True, layout="NHWC"
    ),
    "bnormbfp16fp32 -n 2 -H 4 -W 5 -F 2": sw.BatchNormSignature(
        (2, 60), training=False, dtype=torch.bfloat16
    ),
    "bnorm -n 2 -H 4 -W 5 -m 1 -b 1": sw.BatchNormSignature(IMAGES, direction="backward"),
    "gemm -b 2 -m 3 -k 4 -n 5 -v 1": sw.MatmulSignature((2, 3, 4), (2, 4, 5), other_layout="021"),
}
NO_COMMAND = sw.MatmulSignature((3, 4), (4, 5), bias=True, output_layout=sw.Permutation((1, 0)))


@pytest.mark.parametrize(("command", "signature"), COMMANDS.items())
def test_commands_and_json_read_back(command, signature):
    for words in ([command], driver_command(signature)):
        assert [case.signature for case in read_workload(words).cases] == [signature]
    assert signature_from_json(json.loads(json.dumps(signature.to_json()))) == signature


@pytest.mark.parametrize("signature", COMMANDS.values())
def test_the_dashboard_accepts_the_command(signature):
    command = driver_command(signature)
    case = CaseResult("key", "name", "op", "ok", command=command)
    assert Command.of(case, Environment("", "cpu", 1, {}, (), "", "")).words() == ["run", *command]


def test_a_wrong_peer_is_explained_and_not_timed(monkeypatch):
    signature, heard = NO_COMMAND, []
    monkeypatch.setattr(torch, "compile", lambda module, **_: lambda *args: module(*args) + 1)
    job = Job(signature, lambda options: sw.compile(signature).artifact)
    settings = Settings(effort=Effort(0, rounds=1), peers=("inductor",), complain=heard.append)
    case, _ = run_job(job, settings)
    assert (case.status, case.speed_against("inductor")) == ("ok", None)
    assert "inductor is not timed: its result is wrong" in heard[0]


def test_what_the_grammar_cannot_say_has_no_command():
    assert driver_command(NO_COMMAND) is None


@pytest.mark.parametrize(
    "signature",
    [*COMMANDS.values(), sw.BatchNormSignature(IMAGES), NO_COMMAND],
    ids=lambda s: s.name,
)
def test_matches_float64_and_is_timed_beside_torch(signature):
    job = Job(signature, lambda options: sw.compile(signature).artifact)
    case, _ = run_job(job, Settings(effort=Effort(0, rounds=1)))
    assert case.status == "ok", case.reason
    assert case.speed_against("eager")
    if isinstance(signature, sw.MatmulSignature):
        assert any(kernel.dispatch.schedule for kernel in case.kernels)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sw.LayerNormSignature((2, 3), 2), "must end input_shape"),
        (lambda: sw.BatchNormSignature((1, 3)), "more than one value"),
        (lambda: sw.MatmulSignature((2, 3), (4, 5)), r"\(M, K\) and \(K, N\)"),
        (lambda: sw.MatmulSignature((2, 3), (3, 5), layout="NHWC"), "an order of 01"),
    ],
)
def test_bad_fields_are_named(make, cause):
    with pytest.raises(sw.InvalidValueError, match=cause):
        make()


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), ("cuda-sim", "float16")]
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_attention_is_right_and_is_torchs(direction, device, dtype):
    fields = {"is_causal": True} if dtype != "bfloat16" else {"mask_shape": (19, 21), "scale": 0.3}
    signature = sw.AttentionSignature(
        (1, 4, 19, 16), (1, 2, 21, 16), **fields, dtype=dtype, layout="BSHD", direction=direction
    )
    kernel = sw.compile(signature, device=device)
    (case,) = sw.profile(kernel).cases
    assert case.status == "ok", case.reason
    fused = direction == "forward" or device != "cpu"
    assert (
        any(
            each.name.startswith("attention_d" * (direction != "forward") or "attention")
            for each in kernel.dispatches
        )
        == fused
    )
    args = replace(signature, dtype="float32").sample_args()
    torch.testing.assert_close(signature.module()(*args), signature.baseline(*args)())
