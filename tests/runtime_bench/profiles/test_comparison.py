import random
from dataclasses import replace

import pytest
from support.made_up import ENVIRONMENT, case, failed, kernel, timing

from stridewise import Profile
from stridewise.runtime_bench.profiles.comparison import compare, match_kernels
from stridewise.runtime_bench.profiles.results import Timing


def pair(before, after, environment=ENVIRONMENT, **options):
    profiles = Profile(ENVIRONMENT, [before]), Profile(environment, [after])
    [only] = compare(*profiles, **options).pairs
    return only


@pytest.mark.parametrize(
    ("ours", "torch", "verdict", "fails"),
    [
        pytest.param(102, 200, "same", False, id="no change"),
        pytest.param(160, 320, "same", False, id="the machine slowed"),
        pytest.param(100, 160, "slower", False, id="only torch sped up"),
        pytest.param(110, 200, "slower", False, id="below the limit"),
        pytest.param(125, 200, "slower", True, id="above the limit"),
        pytest.param(100, 100, "slower", True, id="a doubling hidden by a faster machine"),
        pytest.param(400, 400, "slower", True, id="a doubling on a slower machine"),
        pytest.param(240, 400, "unclear", False, id="a small change within a large drift"),
        pytest.param(50, 200, "faster", False, id="faster"),
    ],
)
def test_torch_tells_drift_from_change(ours, torch, verdict, fails):
    compared = pair(case(ours=100, torch=200), case(ours=ours, torch=torch))
    assert (compared.verdict, compared.fails_above(15)) == (verdict, fails)
    assert compared.change.drift == pytest.approx(torch / 200)
    assert compared.change.caveat is None


@pytest.mark.parametrize(
    ("differences", "fields", "caveat"),
    [
        ({}, {"torch": None}, "torch was not timed"),
        ({"versions": {"torch": "3.0"}}, {}, "torch versions differ"),
        ({"threads": 8}, {}, "threads differ"),
        ({"device": "Another CPU"}, {}, "devices differ"),
        ({}, {"device": "A worker's CPU"}, "devices differ"),
        ({"target": "vulkan:rdna3"}, {}, "torch ran on the CPU"),
    ],
)
def test_without_a_reference_it_says_why_and_still_fails_a_doubling(differences, fields, caveat):
    environment = replace(ENVIRONMENT, **differences)
    drifted, doubled = (pair(case(), case(ours=t, **fields), environment) for t in (125, 200))
    assert caveat in drifted.change.caveat
    assert (drifted.verdict, drifted.change.drift) == ("unclear", None)
    assert drifted.may_be_above(15) and not drifted.fails_above(15)
    assert doubled.fails_above(15) and not doubled.may_be_above(15)


def test_a_steady_machine_needs_no_reference():
    assert pair(case(torch=None), case(ours=120, torch=None), steady=True).fails_above(15)


def test_noise_is_named_and_never_excuses_a_doubling():
    def noisy(median):
        rounds = tuple((median * factor,) for factor in (0.3, 0.6, 1, 2, 5))
        return case(timings={"direct": Timing(rounds), "eager": timing(200)})

    compared = pair(noisy(100), noisy(130))
    assert (compared.verdict, compared.change.caveat) == ("unclear", "the rounds are too noisy")
    assert pair(noisy(100), noisy(200)).fails_above(15)


def test_rounds_pair_up_when_one_way_drops_out_early():
    slowing = Timing(((100.0,),) * 3 + ((150.0,),) * 7)
    after = case(timings={"direct": slowing, "eager": timing(200, rounds=3)})
    assert pair(case(), after).change.ratio == pytest.approx(1)


def test_a_single_round_is_not_trusted():
    brief = case(timings={"direct": timing(100, rounds=1), "eager": timing(200, rounds=1)})
    assert pair(case(), brief).change.caveat == "there are too few rounds"


def simulated_run(chance, slowdown=1.0):
    """A machine that drifts by run and by round, with bursts that hit one way of calling."""
    machine = chance.uniform(1, 1.6)

    def rounds(time, moments):
        time *= machine * chance.lognormvariate(0, 0.04)
        bursts = [chance.uniform(1, 2) if chance.random() < 0.15 else 1 for _ in moments]
        return Timing(tuple((time * moment * burst,) for moment, burst in zip(moments, bursts)))

    cases = []
    for number in range(20):
        moments = [chance.lognormvariate(0, 0.1) for _ in range(10)]
        timings = {"direct": rounds(100 * slowdown, moments), "eager": rounds(200, moments)}
        cases.append(case(str(number), timings=timings))
    return Profile(ENVIRONMENT, cases)


def test_the_gate_on_a_simulated_shared_machine():
    chance = random.Random(0)

    def failures(slowdown):
        return len(compare(simulated_run(chance), simulated_run(chance, slowdown)).failures(15))

    assert sum(failures(1) > 0 for _ in range(50)) <= 5
    assert all(failures(2) == 20 for _ in range(10))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("ok", "wrong", "broken"),
        ("ok", "failed", "broken"),
        ("wrong", "ok", "fixed"),
        ("failed", "failed", "untimed"),
        ("ok", "skipped", "untimed"),
    ],
)
def test_statuses(before, after, verdict):
    compared = pair(case(status=before), case(status=after))
    assert (compared.verdict, compared.change) == (verdict, None)
    assert compared.fails_above(1000) == (verdict == "broken")


def test_times_of_zero_have_no_ratio():
    assert pair(case(ours=0.0), case()).verdict == "untimed"


def test_cases_match_by_key_and_the_worst_come_first():
    before = Profile(ENVIRONMENT, [case(key) for key in "abcde"])
    after = [case("a", 50), case("b", name="renamed"), case("c", 300), failed("d"), case("f")]
    comparison = compare(before, Profile(ENVIRONMENT, after))
    assert [pair.after.key for pair in comparison.pairs] == list("dcba")
    assert (comparison.only_before, comparison.only_after) == ((case("e"),), (case("f"),))
    assert comparison.warnings == ()


def test_warns_where_the_runs_differ():
    other = replace(ENVIRONMENT, device="B", versions={**ENVIRONMENT.versions, "iree": "3.15.0"})
    assert compare(Profile(ENVIRONMENT, []), Profile(other, [])).warnings == (
        "the device differs: Example CPU before, B after",
        "the iree version differs: 3.14.0 before, 3.15.0 after",
    )


def test_kernels_match_across_schedules_renumbering_and_reordering():
    before = [
        kernel("conv_00000000", 10, module="layer1"),
        kernel("conv_00000000", 20, module="layer2"),
        kernel("main_dispatch_3_softmax", 30),
        kernel("pack_w_11111111", 5),
    ]
    after = [
        kernel("conv_aaaaaaaa", 22, module="layer2"),
        kernel("conv_bbbbbbbb", 19, module="layer1"),
        kernel("main_dispatch_4_softmax", 30),
        kernel("sum_splits_cccccccc", 4),
    ]
    times = [(pair.before_us, pair.after_us) for pair in match_kernels(before, after)]
    assert times == [(10, 19), (None, 4), (20, 22), (30, 30), (5, None)]
