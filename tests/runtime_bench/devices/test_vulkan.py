import gc
from dataclasses import replace

import pytest
import torch
from support.checks import run_python

import stridewise as sw
from stridewise.errors import DeviceError, TooLargeError
from stridewise.runtime_bench.devices.drivers import registry
from stridewise.runtime_bench.devices.registry import device_at, present_gpu
from stridewise.runtime_bench.measure.profiling import check

pytestmark = pytest.mark.vulkan

SIGNATURE = sw.ConvSignature((1, 3, 5, 5), (3, 3, 3, 3), padding=1)


class Doubles(torch.nn.Module):
    def forward(self, *tensors):
        return tuple(tensor + tensor for tensor in tensors)


class RowSums(torch.nn.Module):
    def forward(self, rows):
        return rows.sum(1)


def altered(kernel, **changes):
    manifest = replace(kernel.artifact.manifest, **changes)
    return sw.Kernel(replace(kernel.artifact, manifest=manifest))


def test_tensors_of_any_size_go_there_and_back():
    tensors = [torch.randn(size) for size in (1, 0, 1024, 1025, 300_007)]
    tensors += [torch.randn(size).half() for size in (1, 2049)]
    kernel = sw.compile(Doubles(), tensors, target="vulkan")
    first = kernel(*tensors)
    second = kernel(*first)
    for tensor, doubled, quadrupled in zip(tensors, first, second, strict=True):
        assert torch.equal(doubled, 2 * tensor)
        assert torch.equal(quadrupled, 4 * tensor)


def test_sums_are_right_whatever_the_subgroup_size():
    rows = torch.randn(4, 1024)
    for target in "vulkan", "vulkan:generic":
        sums = sw.compile(RowSums(), (rows,), target=target)(rows)
        torch.testing.assert_close(sums, rows.sum(1), atol=1e-4, rtol=1e-4)


def test_a_model_with_frozen_weights_has_a_time_for_each_layer():
    model = torch.nn.Sequential(*(torch.nn.Conv2d(5, 5, 3, padding=1) for _ in range(2)))
    x = torch.randn(1, 5, 6, 6)
    kernel = sw.compile(model, (x,), target="vulkan")
    torch.testing.assert_close(kernel(x), model(x))
    (case,) = sw.profile(kernel, (x,)).cases
    layers = [k for k in case.kernels if k.dispatch.kind == "compute"]
    assert [(k.dispatch.module, k.median_us > 0) for k in layers] == [("0", True), ("1", True)]


def test_a_binary_for_another_subgroup_size_is_refused(tmp_path):
    kernel = sw.compile(SIGNATURE, target="vulkan")
    here = kernel.artifact.manifest.target
    other = replace(here, subgroup_size=2 * here.subgroup_size, features=("subgroups",))
    altered(kernel, target=other).save(tmp_path / "other.swb")
    with pytest.raises(DeviceError, match=f"has subgroups of {here.subgroup_size} threads"):
        sw.load(tmp_path / "other.swb")


def test_the_devices_limits_are_enforced():
    kernel, gpu = sw.compile(SIGNATURE, device="vulkan"), device_at("vulkan").find()
    with pytest.raises(TooLargeError, match="holds at most"):
        altered(kernel, arena_bytes=gpu.target.buffer_bytes + 1)(*SIGNATURE.sample_args())
    greedy = replace(kernel.dispatches[0], resources={"shared_memory_bytes": 2**20})
    with pytest.raises(DeviceError, match="1048576 bytes of shared memory"):
        altered(kernel, dispatches=(greedy,))(*SIGNATURE.sample_args())


def test_an_earlier_result_on_the_device_cannot_pass_verification(monkeypatch):
    kernel, inputs = sw.compile(SIGNATURE, target="vulkan"), SIGNATURE.sample_args()
    assert check(kernel, SIGNATURE, inputs).fault is None
    monkeypatch.setattr(kernel.session, "invoke", lambda buffers: None)
    assert "NaN" in check(kernel, SIGNATURE, inputs).fault


def test_a_profile_times_kernels_and_transfers_and_names_the_cpu_peer():
    (case,) = sw.profile(sw.compile(SIGNATURE, target="vulkan")).cases
    assert case.status == "ok"
    assert set(case.timings) == {"direct", "torch-cpu"}
    assert case.transfer_us > 0
    assert all(k.median_us > 0 and k.dispatch.resources["workgroup_size"] for k in case.kernels)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_software_device_closes_with_its_last_kernel(in_a_cycle):
    gpu, args = device_at("vulkan").find(), SIGNATURE.sample_args()
    first, second = (sw.compile(SIGNATURE, target="vulkan") for _ in range(2))
    expected, call = first(*args), second.clock.bind(args)
    second.session.cycle = call if in_a_cycle else None
    del first, second
    call()
    assert gpu.uri in registry.devices
    del call
    gc.collect()
    assert (gpu.uri not in registry.devices) == gpu.software
    assert torch.equal(sw.compile(SIGNATURE, target="vulkan")(*args), expected)


def test_auto_takes_no_software_driver():
    if not device_at("vulkan").find().software:
        pytest.skip("the Vulkan device is real")
    chosen = present_gpu("auto", None)
    assert chosen is None or chosen.backend != "vulkan"
    assert present_gpu("auto", "vulkan").backend == "vulkan"


def test_exit_is_silent_with_kernels_and_bound_calls_alive(tmp_path):
    sw.compile(SIGNATURE, target="vulkan").save(tmp_path / "conv.swb")
    code = (
        "import torch, stridewise as sw\n"
        "kernel = sw.load('conv.swb')\n"
        "args = torch.ones(1, 3, 5, 5), torch.ones(3, 3, 3, 3)\n"
        "y, call = kernel(*args), kernel.clock.bind(args)\n"
        "torch.cycle = [kernel, call]\n"
        "print(y.max().item())"
    )
    done = run_python(code, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "27.0\n", "")
