"""One run of a plan: its conditions are played in turn, until each check is decided."""

import contextlib
import dataclasses
import errno
import functools
import signal
import time
from collections.abc import Iterator

from tqdm import tqdm

from pb_certify.certificate.doubts import Doubt, as_plan_line
from pb_certify.errors import RunError, tell
from pb_certify.policies.loaded import Loaded
from pb_certify.signoff.checks import Check, checks_of, plan_verdict
from pb_certify.signoff.conditions import Condition, cut_short, find_players, forbidden_by, try_conditions
from pb_certify.signoff.episodes import Outcomes, Stand, outcomes_in_order, switch_to
from pb_certify.signoff.interruption import Interruption
from pb_certify.signoff.measures import Outcome
from pb_certify.signoff.plan import Plan
from pb_certify.signoff.table import EpisodeTable
from pb_certify.signoff.tries import digest, question_of
from pb_certify.sim.hangs import watching_for_hangs
from pb_certify.sim.trials import ONE_SCENARIO, drift_since
from pb_certify.sim.workers import Workers, like_a_worker, start_workers


class Signoff:
    """One run of a plan, whose folder is the current one."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.players = plan, find_players(plan)
        self.conditions = {name: Condition(plan, name, self.players) for name in plan.conditions}
        self.checks = checks_of(plan)
        self.counted = dict.fromkeys(plan.conditions, 0)
        self.warnings: dict[str, None] = {}  # in order, and once each
        self.interruption, self.stopped, self.seconds = Interruption(), "", 0.0

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings[text] = None
            tell(f"warning: {text}.")

    def checks_in(self, condition: Condition) -> list[Check]:
        return [check for check in self.checks if check.condition == condition.name]

    def try_out(self, workers: Workers) -> None:
        """Try every condition, so that a fault in the last shows before the first is played."""
        plan = self.plan
        for check in self.checks[: len(plan.requirements)]:
            fewest = check.fewest_episodes() if check.high - check.low < float("inf") else 1
            if fewest is None or fewest > plan.max_episodes:
                cost = f"it takes {fewest:,} episodes at best" if fewest else "no number of episodes can show it"
                self.warn(f"{check.need.name} can't pass with max_episodes = {plan.max_episodes:,}: {cost}")
        for condition in self.conditions.values():
            for text in condition.warnings:
                self.warn(text)
        try_conditions(plan, list(self.conditions.values()), self.players, workers, self.checks)

    def settle_seed(self, loaded: Loaded) -> tuple[str, str]:
        """After the trials, when all is loaded. Returns hashes of the question and of the controller alone."""
        player = self.players[None]
        own = player.origin.get("policy_sha256"), "" if player.candidate.saved else player.candidate.name
        others = sorted({loaded.hashes[path] for path in loaded.stamps if path in loaded.hashes})
        question = question_of(self.plan, [own, others])
        if self.plan.seed is None:
            self.plan = dataclasses.replace(self.plan, seed=int(question[:8], 16))
        for condition in self.conditions.values():
            condition.course = dataclasses.replace(condition.course, seed=self.plan.seed)
        return question, digest(own, self.plan.env_id)

    def doubt(self, condition: Condition, doubt: Doubt, player: str | None = None) -> None:
        """Void the checks that this player takes part in, unless the plan takes the assumption on."""
        if doubt.key in self.plan.assumed:
            condition.doubts[doubt] = None
            return
        for check in self.checks_in(condition):
            if player in (None, check.need.baseline):
                check.cancel(doubt.text(as_plan_line))

    def count(self, condition: Condition, checks: list[Check], outcomes: Outcomes) -> dict[str | None, Outcome]:
        """Give the next episode to the checks, and return what counted. Baselines that no check needs are ignored,
        because whether they were played depends on how far ahead the workers were."""
        number, played = self.counted[condition.name], dict[str | None, Outcome]()
        for player in self.needed(checks):
            name = self.players[player].candidate.name
            if isinstance(outcome := outcomes[player], str):
                raise RunError(f"episode {number} of {name} in {condition.name} failed: {outcome}")
            played[player] = outcome
            if outcome.forbidden:
                self.doubt(condition, forbidden_by(name), player)
            for doubt in outcome.doubts:
                self.doubt(condition, doubt, player)
            condition.ends.add((outcome.length, outcome.early))
        own = played[None]
        for check in checks:
            if any(outcome.cut for outcome in played.values()):
                check.cancel(cut_short(condition.course.horizon))
            other = played.get(check.need.baseline) if check.need.baseline else None
            total = check.read(own, f"episode {number}")
            check.count(total, check.read(other, f"the baseline's episode {number}") if other else None)
            check.filled += own.totals[check.need.measure] is None and len(check.raw) > number
        self.counted[condition.name] += 1
        condition.marks.append(own.mark)
        return played

    def needed(self, checks: list[Check]) -> list[str | None]:
        return list(dict.fromkeys([None, *(check.need.baseline for check in checks if check.wants_episodes)]))

    def play_condition(self, condition: Condition, workers: Workers, table: EpisodeTable) -> None:
        checks, most, wait_for = self.checks_in(condition), self.plan.max_episodes, self.interruption.wait_for
        wait_for(switch_to, workers, condition.name)
        stream = outcomes_in_order(workers, condition.course, most, functools.partial(self.needed, checks))
        start, told, name = time.perf_counter(), time.perf_counter(), condition.name
        with contextlib.closing(stream), tqdm(desc=name, total=most, leave=False, disable=None, unit="episode") as bar:
            while (undecided := sum(check.wants_episodes for check in checks)) and self.counted[name] < most:
                table.add(name, self.counted[name], self.count(condition, checks, wait_for(next, stream)))
                bar.set_postfix_str(f"{undecided} of {len(checks)} checks open", refresh=False)
                bar.update()
                if bar.disable and time.perf_counter() > told + 30:  # in a log file
                    told = time.perf_counter()
                    tell(f"{name}: {self.counted[name]:,} episodes, {undecided} of {len(checks)} checks open")
        self.seconds += time.perf_counter() - start
        wait_for(self.look_back, condition, workers)
        tell(f"{name}: {plan_verdict(checks)} after {self.counted[name]:,} episodes")

    def look_back(self, condition: Condition, workers: Workers) -> None:
        """Raise the doubts that only all of a condition's episodes can settle."""
        for baseline, player in self.players.items():
            trial = functools.partial(condition.course.trial, candidate=player.candidate)
            for doubt in drift_since(workers, trial, condition.references[baseline]):
                self.doubt(condition, doubt)
        for doubt in condition.course.horizon.doubts(condition.ends):
            self.doubt(condition, doubt)
        if condition.one_scenario and len({*condition.marks, *(trial.mark for trial in condition.trials)}) == 1:
            self.doubt(condition, ONE_SCENARIO)
        for other in self.conditions.values():
            if condition.is_just_like(other):
                fault = f"the conditions {other.name} and {condition.name} gave the very same episodes"
                self.doubt(condition, Doubt("allow_same_conditions", fault, "See that their arguments take effect"))
        for check in self.checks_in(condition):
            check.check_strictness()
            check.check_later_episodes()

    def play_all(self, workers: Workers, table: EpisodeTable) -> None:
        """If it can't finish, `stopped` says why, and the episodes so far still count."""
        try:
            for condition in self.conditions.values():
                with like_a_worker():
                    self.play_condition(condition, workers, table)
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
            self.interruption.number = self.interruption.number or signal.SIGINT
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise  # the table lacks an episode that was counted
            self.stopped = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            tell(f"error: {self.stopped}.")

    @contextlib.contextmanager
    def prepared(self, processes: int | None) -> Iterator[Workers]:
        """Workers that are ready to play. Inside, a signal ends only the wait for an episode."""
        makers = {name: condition.make_env for name, condition in self.conditions.items()}
        make_stand = functools.partial(Stand, makers, {key: each.candidate for key, each in self.players.items()})
        processes = 0 if "assume_independent" in self.plan.assumed else processes  # copies may share a stream
        with contextlib.closing(start_workers(processes, make_stand, make_stand())) as workers, watching_for_hangs():
            self.try_out(workers)
            with self.interruption.installed():
                yield workers
