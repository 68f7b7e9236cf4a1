import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.targets.registry import resolve_target

DEVICES = ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)]
lengths_op, indices_op = sw.ops.reorder_batched_ad_lengths, sw.ops.reorder_batched_ad_indices


@pytest.fixture(scope="module")
def fbgemm():
    try:
        import fbgemm_gpu  # noqa: F401
    except (ImportError, OSError) as error:
        pytest.skip(f"FBGEMM does not load beside this torch: {error}")
    return torch.ops.fbgemm


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def offsets_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths.tolist())], dtype=dtype)


@st.composite
def batches(draw):
    ads = draw(st.lists(st.sampled_from([0, 1, 2, 3, 8, 9, 40]), min_size=1, max_size=12))
    ads[-1] += not sum(ads)
    tables, broadcast = draw(st.integers(1, 5)), draw(st.booleans())
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    longest = draw(st.sampled_from([1, 3, 20, 400]))
    count = tables * (len(ads) if broadcast else sum(ads))
    lengths = torch.randint(0, longest + 1, (count,), generator=generator, dtype=torch.int32)
    return lengths, offsets_of(torch.tensor(ads)), sum(ads), broadcast


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "offset_type", "variant"),
    [
        (torch.float32, torch.int32, "optimized"),
        (torch.bfloat16, torch.int64, "optimized"),
        (torch.int64, torch.int32, "optimized"),
        (torch.int64, torch.int64, "baseline"),
    ],
)
@settings(max_examples=15)
@given(batches())
def test_both_ops_equal_fbgemm(fbgemm, device, dtype, offset_type, variant, batch):
    lengths, requests, ads, broadcast = batch
    reordered = fbgemm.reorder_batched_ad_lengths(lengths, requests, ads, broadcast)
    assert torch.equal(lengths_op(*batch, device=device), reordered)
    before, after = offsets_of(lengths, offset_type), offsets_of(reordered, offset_type)
    values = (torch.randn(int(before[-1])) * 2**40).to(dtype)
    arguments = before, values, after, requests, ads, broadcast, int(after[-1])
    result = indices_op(*arguments, device=device, variant=variant)
    assert result.dtype == dtype
    assert torch.equal(result, fbgemm.reorder_batched_ad_indices(*arguments))


@pytest.mark.parametrize("device", DEVICES)
def test_rows_are_padded_to_max_batch_size(fbgemm, device):
    arguments = ints(1, 2, 1, 0, 1, 2), ints(0, 2, 3), 3, False, 5
    result = lengths_op(*arguments, device=device)
    assert result.tolist() == [1, 2, 1, 0, 0, 1, 0, 2, 0, 0]
    assert torch.equal(result, fbgemm.reorder_batched_ad_lengths(*arguments))


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_result_too_large_for_the_caches_is_right(broadcast):
    signature = ReorderSignature(50, 7, 41, 307, broadcast)
    arguments = signature.sample_args()
    result = indices_op(*arguments, 50 * 41, broadcast)
    assert torch.equal(result, signature.reference(*arguments)[0])


def test_sliced_tensors_and_mixed_offset_types_are_taken():
    values = ints(9, 10, 11, 12, 20, 30, 40, 41)[1:]
    before = ints(0, 0, 1, 1, 3, 3, 4, 4, 4, 4, 5, 5, 7, 7)[::2]
    after, requests = (ints(*v, dtype=torch.int64) for v in ([0, 1, 3, 4, 5, 5, 7], [0, 2, 3]))
    assert indices_op(before, values, after, requests, 3).tolist() == [10, 11, 12, 30, 20, 40, 41]


def test_a_batch_with_nothing_to_move_is_still_checked():
    assert indices_op(ints(0, 0), ints(), ints(0, 0), ints(0, 1), 1).tolist() == []
    assert lengths_op(ints(), ints(0), 0).tolist() == []
    with pytest.raises(sw.InvalidValueError, match="cat_ad_offsets must end"):
        indices_op(ints(0, 3), ints(), ints(0, 3), ints(0, 1), 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values_type", "errors"),
    [
        (torch.int32, torch.float32, [1, -1, 2**31 - 200, -(2**31)]),
        (torch.int64, torch.bfloat16, [1, 2**32]),
    ],
)
def test_every_wrong_offset_raises(device, broadcast, dtype, values_type, errors):
    requests, ads = ints(0, 2, 2, 13, dtype=dtype), 13
    lengths = torch.arange(2 * (3 if broadcast else ads), dtype=torch.int32) % 3 + 2
    if broadcast:
        # Nothing reads the segments of a request with no ads, so no other offset contradicts them.
        requests = ints(0, 2, 3, 13, dtype=dtype)
    after = offsets_of(lengths_op(lengths, requests, ads, broadcast), dtype)
    before = offsets_of(lengths, dtype)
    values = torch.ones(int(before[-1]), dtype=values_type)
    arguments = before, values, after, requests, ads, broadcast, int(after[-1])
    assert indices_op(*arguments, device=device).sum() == after[-1]
    for offsets in before, after, requests:
        # A call on the software driver takes long, and the check is the same source everywhere.
        places = range(len(offsets))[:: -4 if device == "vulkan" else 1]
        for at, error in itertools.product(places, errors):
            if offsets is requests and abs(error) == 1 and 0 < at < 3:
                continue  # That is another valid split of the ads, if lengths happen to agree.
            offsets[at] += error
            with pytest.raises(sw.InvalidValueError, match="offsets"):
                indices_op(*arguments, device=device)
            offsets[at] -= error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ints(1, 2, 3), ints(0, 2), 2), "not the same number of tables"),
        ((ints(1, 2), ints(0, 3, 2), 2), "must not fall"),
        ((ints(1, 2), ints(0, 1), 2), r"end with num_ads_in_batch \(2\)"),
        ((ints(1, 2), ints(), 2), "leading zero"),
        ((ints(1, 2), ints(0, 2), 2, True, 4), "cannot be combined"),
        ((ints(1, 2), ints(0, 2), 2, False, 1), "is below"),
        ((ints(1, 2).double(), ints(0, 2), 2), "got float64"),
        (([1, 2], ints(0, 2), 2), "must be a tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(sw.InvalidValueError, match=message):
        lengths_op(*arguments)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "metal", "cpu:neoverse-n1"])
def test_one_binary_serves_all_shapes_on_other_targets(target):
    small, large = (
        compile_source(signature, resolve_target(target), Options())
        for signature in (
            ReorderSignature(2, 3, 4, 5, dtype="int64"),
            ReorderSignature(900, 20, 100, 50, True, "int64"),
        )
    )
    assert small.binary == large.binary
    assert small.manifest.sizes != large.manifest.sizes
