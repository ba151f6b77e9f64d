"""A sign-off's episodes: playing them in their seeds' order until no more are wanted."""

import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import gymnasium as gym

from pb_certify.errors import RunError
from pb_certify.policies import Policy
from pb_certify.policies.candidates import Candidate
from pb_certify.signoff.measures import Outcome, doubts_about, is_unclear, total_of
from pb_certify.signoff.plan import Measure, Requirement
from pb_certify.sim.environments import EnvFn
from pb_certify.sim.playing import play, with_final_info
from pb_certify.sim.seeds import episode_seed
from pb_certify.sim.simulator import Horizon
from pb_certify.sim.trials import Transcript
from pb_certify.sim.workers import Job, Workers, like_a_worker

Outcomes = dict[str | None, Outcome | str]  # by baseline, and None for the policy; text says how an episode failed


class StepLog(gym.Wrapper):
    """Keeps each step as a line of text, and the keys that info had."""

    def __init__(self, env: gym.Env, keys: list[str]) -> None:
        super().__init__(env)
        self.keys, self.lines = keys, ["\t".join(["step", "action", "next observation", "reward", *keys])]
        self.given: set[str] = set()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, _, _, info = result = super().step(action)
        info = with_final_info(info) if "final_info" in info else info
        cells = len(self.lines), action, obs, reward, *(info.get(key, "") for key in self.keys)
        self.lines.append("\t".join(" ".join(str(cell).split()) for cell in cells))
        self.given.update(map(str, info))
        return result


class Stand(gym.Wrapper):
    """One process's environment, in one condition at a time: some simulators allow only one copy.

    It holds the policies too, so that they are sent to a worker once.
    """

    def __init__(self, makers: dict[str, EnvFn], candidates: dict[str | None, Candidate]) -> None:
        self.makers, self.candidates, self.condition = makers, candidates, next(iter(makers))
        self.actors: dict[str | None, Policy] = {}
        super().__init__(makers[self.condition]())

    def actor(self, player: str | None) -> Policy:
        if player not in self.actors:
            self.actors[player] = self.candidates[player].acting_in(self)
        return self.actors[player]

    def select(self, condition: str) -> None:
        if condition != self.condition:
            self.env.close()
            self.env, self.condition, self.actors = self.makers[condition](), condition, {}


def switch_to(workers: Workers, condition: str) -> None:
    """Put every process's stand in that condition."""
    stand: Any = workers.env
    workers.in_each(Stand.select, condition)
    with like_a_worker():
        stand.select(condition)


@dataclasses.dataclass(frozen=True)
class Course:
    """What is the same for all of a condition's episodes."""

    condition: str
    seed: int | None
    horizon: Horizon
    measures: list[Measure]
    needs: list[Requirement]

    @functools.cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(measure.of for measure in self.measures if measure.of != "return"))

    def outcome(self, env: gym.Env, act: Policy, series: str, number: int) -> Outcome:
        """An episode depends on (seed, series, number) alone, so every policy and condition meets the same seeds.
        Trials do without the plan's seed, which depends on what they load."""
        seed = episode_seed(env, self.seed if series == "signoff" else 1, "certify", series, number)
        episode = play(env, act, seed, self.horizon.steps, self.keys)
        totals = {measure: total_of(measure, episode) for measure in self.measures}
        unclear = [measure for measure in self.measures if is_unclear(measure, episode)]
        doubts = [doubt for need in self.needs for doubt in doubts_about(need, episode, totals[need.measure])]
        length, cut = len(episode.rewards), self.horizon.cut(episode)
        return Outcome(seed, length, totals, unclear, cut, episode.forbidden, episode.early, doubts)

    def trial(self, env: gym.Env, number: int, candidate: Candidate) -> bytes:
        """A transcript for `check_independence`, with the totals in a place that counts as the environment's."""
        transcript = Transcript(env)
        totals = self.outcome(transcript, candidate.acting_in(env), "trial", number).totals
        transcript.note(())  # where an action would stand
        transcript.note(repr(totals))
        return bytes(transcript.text)

    def job(self, stand: Stand, numbers: range, players: list[str | None]) -> tuple[list[Outcomes], float]:
        """The outcomes, and the seconds that one episode took. A fault is handed back and not raised, because it
        matters only if its episode turns out to count."""
        assert stand.condition == self.condition
        start, played = time.perf_counter(), [Outcomes() for _ in numbers]
        for number, outcomes in zip(numbers, played, strict=True):
            for player in players:
                try:
                    outcomes[player] = self.outcome(stand.env, stand.actor(player), "signoff", number)
                except (Exception, SystemExit) as error:
                    outcomes[player] = fault_text(error)
        return played, (time.perf_counter() - start) / len(numbers)


def fault_text(error: BaseException) -> str:
    if isinstance(error, RunError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"the environment raised {type(error).__name__} in line {place.lineno} of {place.filename}: {error}"


def outcomes_in_order(
    workers: Workers, course: Course, count: int, players: Callable[[], list[str | None]]
) -> Generator[Outcomes, None, None]:
    """Episodes 0, 1, 2 and on. Workers play a little ahead, and what is never asked for is thrown away."""
    seconds = 1.0  # an episode's, as last measured

    def jobs() -> Iterator[tuple[Job, range]]:
        sent = 0
        while sent < count:
            size = 1 if workers.alone else max(1, min(int(0.05 / seconds), sent // (8 * len(workers.pools))))
            yield functools.partial(course.job, players=players()), range(count)[sent : sent + size]
            sent += size

    for played, took in workers.in_order(jobs()):
        seconds = max(took, 1e-6)
        yield from played
