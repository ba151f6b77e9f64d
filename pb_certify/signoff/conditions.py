"""What a plan names, found and tried before any episode counts: its policies, and its environment in each condition."""

import array
import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from pb_certify.certificate.doubts import Doubt, Question, as_plan_line, doubts_from_run, refuse_open
from pb_certify.errors import BadInput, refuse
from pb_certify.files import file_sha256
from pb_certify.policies.candidates import Candidate, find_policy
from pb_certify.signoff.checks import Check
from pb_certify.signoff.episodes import Course, StepLog, fault_text, switch_to
from pb_certify.signoff.measures import Outcome, over_question
from pb_certify.signoff.plan import PLAN_KEYS, Measure, Plan, as_json, did_you_mean
from pb_certify.sim.environments import EnvFn, doubts_about_wrappers, env_factory, wrapper_names, wrappers
from pb_certify.sim.simulator import (
    Horizon,
    check_fit,
    choose_simulator,
    doubts_from_training,
    trained_alike,
)
from pb_certify.sim.trials import ONE_SCENARIO, check_independence
from pb_certify.sim.workers import Workers, like_a_worker

FEWEST_TRIALS, MOST_TRIALS = 3, 20
TOP = "top of the plan"


def cut_short(horizon: Horizon) -> str:
    return f"the environment has no time limit, and an episode met {horizon.name}: set max_episode_steps in the plan"


def forbidden_by(name: str) -> Doubt:
    return Doubt("allow_forbidden_actions", f"{name} took actions that the mask forbids", "Make it keep to the mask")


def asked(plan: Plan, place: str, question: Question | Doubt) -> str:
    return f"{plan.path.name}, {place}: {question.text(as_plan_line)}"


@contextlib.contextmanager
def blaming(plan: Plan, place: str) -> Iterator[None]:
    """Whatever goes wrong inside is bad input, at that place in the plan."""
    try:
        yield
    except BadInput as error:
        error.add_note(f"  at: {plan.path.name}, {place}")
        raise
    except (Exception, SystemExit) as error:
        plan.reject(place, f"{fault_text(error).rstrip('.')}.")


@dataclasses.dataclass
class Player:
    """The policy under test, or a baseline."""

    place: str
    candidate: Candidate
    origin: dict[str, Any]  # for signoff.json


Players = dict[str | None, Player]  # by baseline, and None for the policy


def find_players(plan: Plan) -> Players:
    places: dict[str | None, str] = {None: "policy"}
    for need in plan.requirements:
        if need.baseline:
            places.setdefault(need.baseline, f"baseline of {need.place}")
    players = Players()
    for baseline, place in places.items():
        name = baseline or plan.policy or plan.reject(place, 'name the one to test, as policy = "runs/mine".')
        with blaming(plan, place):
            candidate = find_policy(name, **plan.onnx_settings(baseline))
        if baseline is None and not (plan.env_id or "env_id" in candidate.saved):
            plan.reject("env_id", f'name the environment to run {name} in, as env_id = "module:Name-v0".')
        players[baseline] = Player(place, candidate, dict(policy=name) | candidate.origin())
    return players


def source_files(env_id: str, env: gym.Env) -> dict[str, str]:
    """Hashes by path: the environment's class first, then the module that registers it, and wrappers of the user's."""
    own = [
        type(layer) for layer in wrappers(env) if not type(layer).__module__.startswith(("gymnasium.", "pb_certify."))
    ]
    modules = [inspect.getmodule(type(env.unwrapped)), sys.modules.get(env_id.rpartition(":")[0])]
    paths = [getattr(module, "__file__", None) for module in [*modules, *map(inspect.getmodule, own)]]
    return {os.path.abspath(path): file_sha256(path) for path in paths if path and Path(path).is_file()}


class Condition:
    """Makes the environment once, to see that it takes these arguments and that the policies fit it."""

    def __init__(self, plan: Plan, name: str, players: Players) -> None:
        self.name, self.place = name, f"condition {name!r}"
        self.warnings: list[str] = []
        self.terms: list[str] = []  # how the policies are joined to the environment
        self.doubts: dict[Doubt, None] = {}  # those that the plan takes on, in order
        self.references: dict[str | None, bytes | None] = {}  # each player's first trial
        self.trials: list[Outcome] = []  # the policy's
        self.marks = array.array("q")  # of the policy's counted episodes
        self.ends: set[tuple[int, bool]] = set()  # episodes' lengths, each with whether it was truncated early
        self.one_scenario = False  # as far as the trials show
        own = plan.env_kwargs | plan.conditions[name]
        with blaming(plan, "env_id"):
            limit = own.get("max_episode_steps") or plan.max_episode_steps
            simulator = choose_simulator(players[None].candidate.saved, plan.env_id, own, limit)
            try:
                env_factory(env_id := simulator.env_id, {})
            except Exception as error:
                refuse(f"can't import {env_id} from the plan's folder: {type(error).__name__}: {error}")
        self.make_env: EnvFn = simulator.factory(masks=True)
        with blaming(plan, self.place), contextlib.closing(self.make_env()) as env:
            horizon = simulator.horizon(env)
            self.unsettled = [asked(plan, self.place if horizon.longer else TOP, each) for each in horizon.questions()]
            doubts = doubts_about_wrappers(env) * any(need.of == "return" for need in plan.requirements)
            if "allow_unknown_arguments" not in plan.assumed:
                doubts += simulator.doubts_about_arguments(env, misplaced=PLAN_KEYS)
            self.weigh(plan, doubts, self.place)
            for player in players.values():
                self.admit(plan, player, env)
            self.facts: dict[str, Any] = dict(
                env_id=env_id, env_kwargs=as_json(simulator.kwargs), from_training=as_json(simulator.from_training),
                horizon=horizon.steps, wrappers=wrapper_names(env), sources=source_files(env_id, env),
            )  # fmt: skip
        self.course = Course(name, plan.seed, horizon, plan.measures, plan.requirements)

    def weigh(self, plan: Plan, doubts: list[Doubt], whose: str) -> None:
        """Each becomes an assumption, or a part of the refusal."""
        self.doubts |= {doubt: None for doubt in doubts if doubt.key in plan.assumed}
        self.unsettled += [asked(plan, f"{TOP}, for the {whose}", each) for each in doubts if each not in self.doubts]

    def admit(self, plan: Plan, player: Player, env: gym.Env) -> None:
        candidate = player.candidate
        with blaming(plan, player.place):
            self.warnings += [f"{candidate.name}: {text}" for text in check_fit(candidate, env, bool(plan.env_id))]
            terms, reading = candidate.terms_in(env)
        self.terms += terms
        player.origin |= reading
        place = TOP if player.place == "policy" else player.place.removeprefix("baseline of ")
        self.unsettled += [asked(plan, place, question) for question in candidate.questions_in(env)]

    def is_just_like(self, other: "Condition") -> bool:
        """Whether other arguments changed nothing, in the trials or in any episode that both have played."""
        shared = min(len(self.marks), len(other.marks))
        same = (self.trials, self.references, self.marks[:shared]) == (
            other.trials,
            other.references,
            other.marks[:shared],
        )
        return same and shared > 0 and self.facts["env_kwargs"] != other.facts["env_kwargs"]


def play_trials(plan: Plan, course: Course, candidate: Candidate, env: gym.Env, wanted: set[Measure]) -> list[Outcome]:
    """A few episodes that are not counted, and more while one of the `wanted` measures has not turned up."""
    act, trials = candidate.acting_in(env), list[Outcome]()
    with like_a_worker():
        while len(trials) < FEWEST_TRIALS or (wanted and len(trials) < MOST_TRIALS):
            trials.append(course.outcome(env, act, "pilot", len(trials)))
            wanted = {measure for measure in wanted if trials[-1].totals[measure] is None}
        for need in (need for need in plan.requirements if need.measure in wanted):
            course.outcome(log := StepLog(env, []), act, "pilot", 0)
            step = "last step" if need.measure == Measure("is_success") else "step"
            problem = f"in {len(trials)} episodes, no {step} had {need.of!r} in its info"
            hint = did_you_mean(need.of, sorted({"return", *log.given} - {need.of}))
            plan.reject(need.place, f"{problem}. Give it always, as 0 if need be. {hint}")
    return trials


def try_player(
    plan: Plan, condition: Condition, baseline: str | None, candidate: Candidate, workers: Workers, checks: list[Check]
) -> None:
    """Note in the condition what is open, and void the checks that these episodes already speak against."""
    course, saved = condition.course, candidate.saved
    trial = functools.partial(course.trial, candidate=candidate)
    known = candidate.doubts_in(workers.env)
    doubts, condition.references[baseline] = check_independence(workers, condition.make_env, trial, known)
    trials = play_trials(plan, course, candidate, workers.env, set() if baseline else set(course.measures))
    if baseline is None:
        condition.trials, condition.one_scenario = trials, ONE_SCENARIO in doubts
    if any(outcome.forbidden for outcome in trials):
        doubts.append(forbidden_by(candidate.name))
    condition.ends |= {(outcome.length, outcome.early) for outcome in trials}
    doubts += [doubt for outcome in trials for doubt in outcome.doubts] + course.horizon.doubts(condition.ends)
    if any(outcome.cut for outcome in trials):
        condition.unsettled.append(f"{plan.path.name}, {TOP}: {cut_short(course.horizon)}")
    for check in checks:
        need, source = check.need, f"a trial episode of {candidate.name}"
        for outcome in trials:
            check.inspect(check.read(outcome, source), source)
            if need.measure in outcome.unclear:
                condition.unsettled.append(asked(plan, need.place, over_question(need)))
        if need.of == "return" and not need.clip and saved.get("lowest_return") is not None:
            doubts += doubts_from_training(saved, condition.facts, need.min)
            if trained_alike(saved, condition.facts):
                check.inspect(saved["lowest_return"], f"a training episode of {candidate.name}")
            folder = Path(candidate.name) if Path(candidate.name).is_dir() else Path(candidate.name).parent
            doubts += [] if check.void else doubts_from_run(folder, condition.facts["env_id"], need.min, None)
    whose = f"baseline {baseline}" if baseline else f"policy {candidate.name}"
    condition.weigh(plan, [doubt for doubt in doubts if doubt != ONE_SCENARIO], whose)  # episodes may yet differ


def open_directions(plan: Plan) -> list[str]:
    answers = {True: "less is better, as of a cost", False: "more is better"}
    return [
        asked(plan, need.place, Question("lower_is_better", f"it does not say which way {need.of} is better", answers))
        for need in plan.requirements
        if need.baseline and need.lower_is_better is None and need.of not in ("return", "is_success")
    ]


def try_conditions(
    plan: Plan, conditions: list[Condition], players: Players, workers: Workers, checks: list[Check]
) -> None:
    """Try every player in every condition, and then refuse once for all that is open."""
    try:
        for condition in conditions:
            with blaming(plan, condition.place):
                switch_to(workers, condition.name)
            for baseline, player in players.items():
                own = [c for c in checks if c.condition == condition.name and baseline in (None, c.need.baseline)]
                with blaming(plan, condition.place + (f", {player.place}" if baseline else "")):
                    try_player(plan, condition, baseline, player.candidate, workers, own)
    finally:  # after a fault too, which an open question may well have caused
        refuse_open([*open_directions(plan), *(text for condition in conditions for text in condition.unsettled)])
