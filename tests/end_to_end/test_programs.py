import pytest
from support.program_faults import outcomes_by_seed


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("cpu", range(1, 6)),
        ("cpu", [139]),
        ("cuda-sim", range(9, 11)),
        pytest.param("vulkan", [11], marks=pytest.mark.vulkan),
    ],
)
def test_random_programs_are_right_or_refused(device, seeds):
    """scripts/programs.py goes on from here."""
    faults, counts = outcomes_by_seed(device, seeds)
    assert not faults
    assert counts["torch.compile", "right"] == len(seeds)
