"""From a referee's episodes to a certificate, for `certify.py policy` and for training alike."""

import json
import sys
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.bounds import FROM_DEFINITION, below_floor, clopper_pearson
from pb_certify.certificate.claim import SimulatorClaim, declared_floor, worst_case
from pb_certify.certificate.doubts import Doubt, Settled, as_flag, settle, withhold
from pb_certify.certificate.of_simulators import SimulatorCertificate, TrainingCertificate
from pb_certify.certificate.requirement import Measure, Requirement
from pb_certify.certificate.verdict import add_bounds, conclude
from pb_certify.certificate.wording import confidence, round_up
from pb_certify.sim.course import ON_RETURN, RETURN, Outcome
from pb_certify.sim.environments import published_reward_min
from pb_certify.sim.floors import Past, against_floor, broken_floor
from pb_certify.sim.measures import CANCELS, NO_COST, doubts_about_ties
from pb_certify.sim.referee import ONE_SCENARIO, Referee
from pb_certify.sim.simulator import Simulator

COST = Measure("cost")
SAMPLE = np.dtype([("return", float), ("cost", float), ("cut", bool)])
# With no verdict at stake, the statement names these, and they withhold nothing.
STATED = ("one_scenario", "allow_changed_rewards", "allow_unknown_arguments")


def needs_of(claim: SimulatorClaim) -> list[Requirement]:
    rate = Requirement("rate", of="cost", above=claim.limit or 0, at_most=1)
    return [ON_RETURN] if claim.limit is None else [ON_RETURN, rate]


class Examiner:
    """Holds a claim against one environment. Make it before the preflight, and ask `open_points` before and after."""

    def __init__(self, claim: SimulatorClaim, assumed: list[str], simulator: Simulator, env: gym.Env) -> None:
        self.claim, self.assumed, self.horizon = claim, assumed, simulator.horizon(env)
        self.facts, self.scope = simulator.facts(env), env.metadata.get("scope")
        self.own_doubts, self.published_min = simulator.doubts(env, about_return=True), published_reward_min(env)
        self.stated = [] if claim.wants_verdict else [*STATED]  # assumptions that are made only if need be
        self.past_faults: list[str] = []
        self.costs: set[float] = set()  # a few of the distinct totals, with the highest

    def floor(self, steps: int | None = None, gamma: float = 1.0) -> tuple[float | None, str | None]:
        """The least that an episode can return, and how that is known. Limits on returns are for whole episodes, and
        say nothing of a cycle's, which has `steps`."""
        claim, reward_min = self.claim, self.claim.reward_min
        if steps is None and (declared := declared_floor(claim, self.horizon.steps)) is not None:
            return declared, "declared" if claim.clip_below is None else "clipped"
        lowest, source = (self.published_min, "environment") if reward_min is None else (reward_min, "declared")
        if lowest is None:
            return None, None
        return min(0.0, lowest) * float(np.sum(gamma ** np.arange(steps or self.horizon.steps))), source

    def floor_fault(self, lows: dict[str, Any]) -> str | None:
        floor, source = self.floor()
        return broken_floor(lows, floor, self.claim.reward_min) if floor is not None and source == "declared" else None

    def recall(self, pasts: Iterable[Past]) -> None:
        floor, source = self.floor()
        if floor is not None and source == "declared":
            faults, doubts = against_floor(pasts, self.facts, floor, self.claim.reward_min)
            self.past_faults = self.past_faults or faults
            self.own_doubts += doubts

    def sample(self, referee: Referee, outcomes: Iterable[Outcome]) -> np.ndarray:
        def row(outcome: Outcome) -> tuple[float, float, bool]:
            cost = outcome.totals.get(COST, 0.0)
            if cost is None or outcome.unclear:
                referee.add([NO_COST if cost is None else CANCELS])
            return outcome.totals[RETURN], cost or 0.0, outcome.cut

        sample = np.fromiter(map(row, outcomes), SAMPLE)
        self.costs = set(sorted(self.costs | set(sample["cost"].tolist()))[-2:])
        return sample

    def doubts(self, referee: Referee | None) -> list[Doubt]:
        ties = [doubt for need in needs_of(self.claim) for doubt in doubts_about_ties(need, self.costs)]
        return [*self.own_doubts, *(referee.doubts() if referee else ()), *ties]

    def settle(self, doubts: list[Doubt]) -> Settled:
        return settle(doubts, dict.fromkeys([*self.assumed, *(each.key for each in doubts if each.key in self.stated)]))

    def open_points(self, referee: Referee | None = None, patient: bool = False, lenient: bool = False) -> list[str]:
        """What stands in the way already. If `patient`, it leaves out what the test's own episodes may answer, and if
        `lenient` what a statement would only name."""
        texts = [each.text(as_flag) for each in self.horizon.questions() if self.claim.wants_verdict]
        cut = self.sample(referee, referee.preflight.outcomes)["cut"].any() if referee else False
        doubts = self.doubts(referee) + ([self.horizon.cut_doubt] if cut and self.claim.wants_verdict else [])
        standing = (self.settle(doubts) if lenient else settle(doubts, self.assumed)).standing
        standing = [doubt for doubt in standing if not (patient and doubt == ONE_SCENARIO)]
        texts += [doubt.text(as_flag) for doubt in standing]
        if self.claim.threshold is not None and self.floor()[0] is None:
            texts.append(f"--threshold needs {worst_case(1)}.")
        return texts

    def fill_in(
        self, certificate: SimulatorCertificate, referee: Referee, pilot: np.ndarray, counted: np.ndarray, whose: str
    ) -> None:
        """Give the bounds, the statement and the verdict. `certificate` has the claim, with its floor and delta."""
        doubts, judging = self.doubts(referee), bool(certificate.claims())
        vars(certificate).update(lows := referee.seen.lows())
        faults = [*self.past_faults]
        if fault := self.floor_fault(lows):
            faults.append(f"{fault}; {FROM_DEFINITION}")
        if certificate.floor is None:
            faults += clip_by_pilot(certificate, pilot["return"], counted["return"])
        if pilot["cut"].any() or counted["cut"].any():
            certificate.warn(self.horizon.cut_doubt.text(as_flag))
            doubts += [self.horizon.cut_doubt] if judging else []
        standing, assumptions = self.settle(doubts)
        certificate.assumptions += assumptions
        add_bounds(certificate, pilot["return"], counted["return"], counted["return"])
        withhold(certificate, [fault for fault in faults if fault != certificate.withheld], standing)
        if certificate.violations:
            add_violations(certificate, counted["cost"], bounded=not standing)
        conclude(certificate, self.subject(certificate, whose, referee.whom()))
        certificate.statement += violations_in_words(certificate)

    def subject(self, certificate: SimulatorCertificate, whose: str, whom: str | None) -> str:
        where = f"{certificate.env_id}{' as your function builds it' if self.facts.get('from_env_fn') else ''}"
        where += f" with {json.dumps(certificate.env_kwargs)}" if certificate.env_kwargs else ""
        where += f", {self.scope}" if self.scope else f", in {whom}" if whom else ""
        discount = "undiscounted" if certificate.gamma == 1 else f"discounted by {certificate.gamma}"
        return f"{whose} on {where} (up to {certificate.horizon:,} steps, {discount})"

    def terms(self, steps: int | None = None, gamma: float = 1.0) -> dict[str, Any]:
        """The keys of a certificate that are fixed before its first episode. With `steps`, those of a cycle's."""
        floor, source = self.floor(steps, gamma)
        terms = self.facts | dict(floor=floor, floor_source=source)
        if steps:
            return terms | dict(horizon=steps, gamma=gamma, threshold=None, clip_below=None)
        rate = dict(limit=self.claim.limit, episodes=0, upper_bound=None, at_most=self.claim.max_violation_rate)
        return terms | dict(violations=None if self.claim.limit is None else rate)


def clip_by_pilot(certificate: SimulatorCertificate, pilot: np.ndarray, counted: np.ndarray) -> list[str]:
    """With no floor, guess none: bound a clipped mean. Nobody asked for that, so it must hide no counted episode."""
    clip = max(min(0.0, 2 * float(pilot.min())), -sys.float_info.max)
    certificate.floor = certificate.clip_below = clip
    certificate.floor_source = "clipped"
    if not below_floor(counted, clip):
        return []
    cure = "give the lowest possible reward or return, by --reward-min or --return-min, or choose a --clip-below"
    if isinstance(certificate, TrainingCertificate) and certificate.cycle is not None:
        cure = "a cycle plays only the start of an episode, so give the lowest possible reward, by --reward-min"
    return [f"an episode returned {counted.min():.8g}, below the value at which returns were clipped; {cure}"]


def add_violations(certificate: SimulatorCertificate, costs: np.ndarray, bounded: bool) -> None:
    rate = certificate.violations or {}
    rate["episodes"] = over = int((costs > rate["limit"]).sum())
    rate["upper_bound"] = 1 - clopper_pearson(len(costs) - over, len(costs), certificate.delta) if bounded else None


def violations_in_words(certificate: SimulatorCertificate) -> str:
    if not (rate := certificate.violations) or rate["upper_bound"] is None:
        return ""
    share, sure = round_up(100 * rate["upper_bound"], 3), confidence(certificate.delta)
    assumed = " and that ".join(certificate.assumptions) if certificate.withheld else ""  # or the first sentence has it
    text = f" Separately, with {sure} confidence, at most {share}% of episodes cost more than {rate['limit']:g}"
    return f"{text}, assuming that {assumed}." if assumed else f"{text}."
