import gzip
import json
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from support.checks import invoke
from torch import nn

import stridewise as sw

MM = {
    "Input Dims": [[4, 8], [8, 2]],
    "Input type": ["float"] * 2,
    "Input Strides": [[1, 4], [2, 1]],
}


def recorded(path, step, shapes=True):
    with torch.profiler.profile(record_shapes=shapes) as profiler:
        step()
    profiler.export_chrome_trace(str(path))
    return path.read_bytes()


def event(name, start, time, number, category="cpu_op", **args):
    args = {"External id": number, **args}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": 1,
        "ts": start,
        "dur": time,
        "args": args,
    }


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_training_step_lists_the_models_convolutions(read, tmp_path, layout):
    model, _ = runpy.run_path(str(Path(__file__).parents[3] / "samples/resnet18.py"))["build"]()
    model, x = model.train().to(memory_format=layout), torch.randn(2, 3, 64, 64)
    name, expected = "NHWC" if layout == torch.channels_last else "NCHW", Counter()

    def note(conv, args):
        fields = {"stride": conv.stride, "padding": conv.padding, "layout": name}
        for direction in ["forward", "weight_grad"] + ["input_grad"] * args[0].requires_grad:
            signature = sw.ConvSignature(
                args[0].shape, conv.weight.shape, **fields, direction=direction
            )
            expected[signature] += 1

    for conv in (each for each in model.modules() if isinstance(each, nn.Conv2d)):
        conv.register_forward_pre_hook(note)
    step = lambda: model(x.contiguous(memory_format=layout)).sum().backward()  # noqa: E731
    workload = read(recorded(tmp_path / "step.json.gz", step))
    found = {
        c.signature: c.count for c in workload.cases if isinstance(c.signature, sw.ConvSignature)
    }
    assert found == expected
    assert not (workload.errors or workload.skipped)


def test_every_kind_of_op_is_run_and_ranked_by_the_time_saved(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    norm, x = nn.GroupNorm(2, 6), torch.randn(2, 6, 16)
    recorded(path := tmp_path / "step.json", lambda: norm(layer(x)).square().sum().backward())
    options = "--filter", "attention|groupnorm", "--seconds", "0.01", "--output", tmp_path / "p.swp"
    done = invoke("run", path, *options, "--no-kernels")
    assert done.exit_code == 0, done.stdout + done.stderr
    assert "recorded elsewhere, on a CPU" in done.stdout
    cases = sorted(sw.Profile.load(tmp_path / "p.swp").cases, key=lambda case: -case.saved_us)
    assert sorted((case.op, case.status, "eager" in case.timings) for case in cases) == [
        (op, "ok", True) for op in ("attention", "group_norm") for _ in range(2)
    ]
    assert sorted(cases, key=lambda case: done.stdout.index(case.name)) == cases
    listed = invoke("cases", path).stdout
    assert "layernorm 2x6x16 over 16" in listed and "matmul 12x16 by 16x16 bias" in listed


def test_a_cards_kernels_count_for_the_op_that_launched_them(read):
    events = [
        event("aten::mm", 0, 10, 1, **MM),
        event("aten::launch_it", 1, 5, 2),
        event("aten::relu", 20, 5, 3),
        *(event("k", 50, time, number, "kernel") for number, time in ((1, 100), (2, 30), (3, 7))),
    ]
    trace = {"deviceProperties": [{"id": 0, "name": "A Card"}], "traceEvents": events}
    (case,) = read(json.dumps(trace, indent=1).encode("utf-16")).cases
    assert (case.recorded.each_us, case.recorded.device) == (130, "A Card")
    assert case.signature == sw.MatmulSignature((4, 8), (8, 2), input_layout="10")


def test_launch_times_do_not_pass_for_a_cards(read):
    events = [event("aten::mm", 0, 10, 1, **MM), event("cudaLaunchKernel", 1, 2, 1, "cuda_runtime")]
    workload = read(json.dumps(events))
    assert workload.cases[0].recorded is None and "no times" in workload.warnings[0]


def test_a_trace_without_shapes_says_how_to_record_one(read, tmp_path):
    x = torch.ones(2, 2)
    with pytest.raises(sw.InvalidValueError, match=r"no shapes: .*record_shapes=True"):
        read(recorded(tmp_path / "t.json", lambda: x @ x, shapes=False))


def test_a_trace_that_is_cut_off_keeps_its_whole_events(read):
    text = json.dumps({"traceEvents": [event("aten::mm", 20 * n, 10, n, **MM) for n in range(3)]})
    workload = read(gzip.compress(text[:-30].encode()))
    assert workload.cases[0].count == 2 and "cut off" in workload.errors[0]


def test_boos_commands_are_data(read, only, tmp_path):
    lists = "[[2, 4, 8, 6], [2, 2, 9, 6], [2, 2, 9, 6], [], [], []]", str(["float"] * 3 + [""] * 3)
    strides = "[[192, 6, 24, 1], [108, 54, 6, 1], [108, 54, 6, 1], [], [], []]"
    command = 'aten::scaled_dot_product_attention "{}" "{}" "{}" "{}"'.format
    assert only(
        command(*lists, strides, ["", "", "", "None", "0.0", "True"])
    ) == sw.AttentionSignature(
        (2, 4, 8, 6), (2, 2, 9, 6), is_causal=True, query_layout="BSHD", output_layout="BSHD"
    )
    (error,) = read(command(*lists, strides, f"[open('{tmp_path}/ran', 'w')]")).errors
    assert "must be plain data" in error and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("flags", "tracks"), [("-s 1 -r 0", True), ("-s 1 -r 0 -I 0", False)])
def test_miopens_logger_of_2024_swaps_two_flags(only, flags, tracks):
    line = f"MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -m 1 -F 1 {flags}"
    assert only(line).track_running_stats == tracks
    assert not only(line.partition("./bin/")[2]).track_running_stats


@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 20_000 + "]" * 20_000, "nests deeper"), ('"' + 'a\\",' * 2**20 + '"', "longer than")],
    ids=["nesting", "string"],
)
def test_a_trace_past_the_limits_is_refused(read, value, cause):
    with pytest.raises(sw.InvalidValueError, match=cause):
        read('{"traceEvents": [{"args": ' + value + "}]}")


def test_brackets_in_a_string_are_no_nesting(read):
    events = [event('\\"[{' * 40_000 + "\\", 0, 1, 1), event("aten::mm", 5, 1, 2, **MM)]
    assert len(read(json.dumps({"traceEvents": events})).cases) == 1


def test_a_number_that_an_old_trace_lacks_is_named(read):
    old = {"Input Dims": [[2], [4, 8], [8, 2], [], []], "Input type": ["float"] * 3 + ["Int"] * 2}
    events = [event("aten::mm", 0, 1, 1, **MM), event("aten::addmm", 5, 1, 2, **old)]
    (error,) = read(json.dumps({"traceEvents": events})).errors
    assert "no value for alpha" in str(error)
