"""A check stops early, and is wrong no more often than delta."""

import copy

import numpy as np
import pytest

from benchmark.validity.signoff import PLANS, exact_course, our_limits, simulate, walds_limits
from pb_certify.signoff.checks import Check, plan_verdict, shown_value
from pb_certify.signoff.plan import Requirement

RARE = Requirement("rate", above=0, at_most=0.01)


def decided(need, totals, checks=1, delta=0.05):
    check = Check(need, "only", delta, checks)
    for total in totals:
        if check.is_open:
            check.count(*np.atleast_1d(total).astype(float))
    return check


def test_a_flawless_policy_passes_soon_after_the_limit_of_any_test():
    check = decided(RARE, np.zeros(1000))
    result = check.result()
    assert result["verdict"] == "PASS" and 299 <= result["episodes"] == check.fewest_episodes() <= 360
    assert 1 - 0.05 ** (1 / result["episodes"]) <= result["bound"] <= 0.01


@pytest.mark.slow
def test_rates_are_decided_nearly_as_soon_as_by_walds_test_and_wrongly_at_most_delta():
    limits = our_limits(0.01, 1500)
    passed, failed, _ = exact_course(0.01, *limits)
    assert 0.02 < passed <= 0.05 and 0.02 < failed <= 0.05
    assert (exact_course(0.4, *limits)[2] > 0.5).sum() <= 30
    for rate in 0.002, 0.05, 0.3:
        assert (
            exact_course(rate, *limits)[2].sum() <= 1.25 * exact_course(rate, *walds_limits(0.01, rate, 1500))[2].sum()
        )


@pytest.mark.parametrize(
    "need", [Requirement("rate", above=0, at_most=0.3), Requirement("rate", above=0, at_least=0.6)]
)
@pytest.mark.parametrize("checks", [1, 4])
def test_verdicts_and_bounds_are_wrong_at_most_delta_summed_over_every_sequence(need, checks):
    """Sequences with the same count of ones leave a check in the same state, so each count is followed once."""
    ends, alive = [], {0: (Check(need, "only", 0.1, checks), 1)}
    for n in range(1, 26):
        before, alive = alive, {}
        for ones, (check, ways) in before.items():
            for value in 0, 1:
                (longer := copy.deepcopy(check)).count(value)
                alive[ones + value] = longer, ways + alive.get(ones + value, (None, 0))[1]
        for ones in [ones for ones, (check, _) in alive.items() if not check.is_open or n == 25]:
            check, ways = alive.pop(ones)
            ends.append((check.result(), ways, ones, n))

    def chance(rate, event):
        return sum(ways * rate**ones * (1 - rate) ** (n - ones) for result, ways, ones, n in ends if event(result))

    assert chance(0.4, bool) == pytest.approx(1)
    assert 0.02 < chance(need.threshold, lambda result: result["verdict"] == "PASS") <= 0.1
    assert 0.002 < chance(need.threshold, lambda result: result["verdict"] == "FAIL") <= 0.1 / checks
    for rate in np.linspace(0.02, 0.98, 49):
        assert chance(rate, lambda result, rate=rate: need.sign * (result["bound"] - rate) > 0) <= 0.1


def test_the_exact_sums_describe_what_a_check_does():
    clean, bad = our_limits(0.2, 100)
    for seed in range(30):
        totals = np.random.default_rng(seed).random(100) < [0.05, 0.2, 0.5][seed % 3]
        passes, fails = np.cumsum(~totals) >= clean, np.cumsum(totals) >= bad
        stop = min([99, *np.flatnonzero(passes | fails)])
        check = decided(Requirement("rate", above=0, at_most=0.2), totals)
        assert (len(check.values), check.verdict) == (
            stop + 1,
            ["NOT SHOWN", "PASS", "FAIL"][passes[stop] + 2 * fails[stop]],
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mean, a catastrophe in 2% of episodes", "Beats an equal baseline"])
def test_a_mean_at_its_threshold_is_seldom_decided(name):
    rng = np.random.default_rng(0)
    verdicts = [simulate(PLANS[name], 250, rng) for _ in range(200)]
    assert max(verdicts.count("PASS"), verdicts.count("FAIL")) <= 18  # 10 would be delta


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_at_most_mirrors_at_least_at_any_scale(scale):
    totals = np.random.default_rng(1).uniform(2, 4, 200)
    plain = decided(Requirement("mean", at_least=2.5, min=-1), totals).result()
    mirrored = decided(Requirement("mean", at_most=-2.5 * scale, max=scale), -scale * totals).result()
    assert plain["verdict"] == mirrored["verdict"] == "PASS" and plain["episodes"] == mirrored["episodes"] < 50
    assert 2.5 <= plain["bound"] == pytest.approx(-mirrored["bound"] / scale) and plain["bound"] < 3


def test_a_mean_can_fail_only_with_its_other_limit():
    result = decided(Requirement("mean", at_least=5, min=0), np.ones(100)).result()
    assert result["verdict"] == "NOT SHOWN" and "a FAIL needs max too" in result["statement"]
    result = decided(Requirement("mean", at_least=5, min=0, max=10), np.ones(100), checks=5).result()
    assert result["verdict"] == "FAIL" and result["bound"] < 1 < result["opposite_bound"] <= 5
    assert result["statement"].startswith("With 99% confidence, the average return is at most")


def test_a_rate_of_zero_can_never_pass_and_fails_at_the_first_event():
    need = Requirement("rate", below=0, at_most=0)
    assert Check(need, "only", 0.05, 1).fewest_episodes() is None
    check = decided(need, [0] * 500 + [-1, 0])
    assert (check.verdict, len(check.values), check.result()["bound"] > 0) == ("FAIL", 501, True)


def test_not_shown_says_how_many_episodes_would_decide():
    need, totals = Requirement("mean", at_least=0.45, min=0, max=1), np.tile([0.0, 1.0], 2000)
    needed = decided(need, totals[:100]).result()["episodes_needed"]
    assert needed == pytest.approx(len(decided(need, totals).values), rel=0.1) and needed > 200


def test_a_value_outside_the_limits_voids_a_check_unless_it_is_clipped():
    limits = dict(at_least=0.5, min=0, max=1)
    for outside, clipped in (-3, 0), (7, 1):
        totals = [1, outside] + [1] * 50
        void = decided(Requirement("mean", **limits), totals).result()
        assert (void["verdict"], void["bound"]) == ("NOT SHOWN", None) and f"return of {outside}" in void["void"]
        check = decided(Requirement("mean", clip=True, **limits), totals)
        assert check.verdict == "PASS" and check.values[1] == clipped and "assuming" not in check.result()["statement"]
    assert decided(Requirement("beats", baseline="old", min=0, max=1), [(1, -1)] * 50).void


@pytest.mark.parametrize(
    "keys, verdict",
    [({}, "FAIL"), ({"margin": -0.4}, "PASS"), ({"lower_is_better": True}, "PASS"),
     ({"lower_is_better": True, "margin": 0.4}, "FAIL")],
)  # fmt: skip
def test_beats_compares_the_difference_with_the_margin(keys, verdict):
    assert decided(Requirement("beats", baseline="old", min=0, max=1, **keys), [(0.3, 0.5)] * 200).verdict == verdict


def test_a_plan_passes_only_if_every_check_does():
    passed, failed, open_ = (decided(RARE, totals) for totals in (np.zeros(400), np.ones(5), np.zeros(5)))
    verdicts = [plan_verdict(checks) for checks in ([passed] * 2, [passed, open_], [open_, failed, passed])]
    assert verdicts == ["PASS", "NOT SHOWN", "FAIL"]


def test_printed_bounds_round_away_from_the_claim():
    mean = Requirement("mean", at_least=1, min=-9)
    assert [shown_value(RARE, 0.0099123, sign) for sign in (1, -1)] == ["0.991%", "0.992%"]
    assert [shown_value(mean, -1.234567, sign) for sign in (1, -1)] == ["-1.2346", "-1.2345"]
    assert shown_value(Requirement("rate", above=0, at_least=0.9995), 0.99957, 1) == "99.95%"
