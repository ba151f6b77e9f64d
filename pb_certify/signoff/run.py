"""`certify.py signoff`: from a plan of requirements to a verdict, a table of episodes and a report."""

import contextlib
import csv
import dataclasses
import datetime
import functools
import json
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from pb_certify.commands.output import drop_output
from pb_certify.errors import Exit, RunError, explained_failures, refuse, tell
from pb_certify.files import FORMAT, package_versions, write_bytes, write_json
from pb_certify.signoff.checks import Check, plan_verdict
from pb_certify.signoff.conditions import Condition, cut_short, find_players, forbidden_by, try_conditions
from pb_certify.signoff.episodes import Outcomes, Stand, StepLog, outcomes_in_order, switch_to
from pb_certify.signoff.measures import Outcome
from pb_certify.signoff.plan import Measure, Plan, did_you_mean, read_plan
from pb_certify.signoff.report import signoff_lines, signoff_page
from pb_certify.sim.questions import Doubt, as_plan_line, assumptions_behind, refuse_open
from pb_certify.sim.trials import ONE_SCENARIO, drift_since
from pb_certify.sim.workers import Workers, like_a_worker, start_workers, watching_for_hangs

FILES = ("signoff.json", "episodes.csv", "report.html")


@dataclasses.dataclass
class SignoffArgs:
    """Check a plan's requirements in each of its conditions. Exit code 0: PASS; 2: bad input; 3: FAIL or NOT SHOWN."""

    plan: tyro.conf.Positional[str]
    """the plan, a TOML file"""
    out_dir: str | None = None
    """the folder for signoff.json, episodes.csv and report.html; an earlier sign-off is never overwritten"""
    policy: str | None = None
    """instead of the plan's: a run folder, a .pt or .onnx file, or module:name"""
    env_id: str | None = None
    """instead of the plan's env_id"""
    seed: int | None = None
    """seed of the episodes, instead of the plan's; 1 if neither gives one"""
    workers: int | None = None
    """processes that play them; if left out, one for each core allowed, at most 8; 0 for this process"""
    json: bool = False
    """print only signoff.json's content"""
    replay: int | None = None
    """sign nothing off, but play the episode with this number again and print its steps"""
    condition: str | None = None
    """the condition of --replay, where the plan has several"""


class Interruption:
    """Lets SIGINT and SIGTERM end the wait for an episode, but never the counting of one or the writing of files."""

    def __init__(self) -> None:
        self.number, self.waiting = 0, False

    def handle(self, number: int, frame: Any) -> None:
        self.number = number
        if self.waiting:
            self.waiting = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, self.handle))
            yield

    def wait_for(self, function: Any, *arguments: Any) -> Any:
        self.waiting = True
        try:
            if self.number:
                raise KeyboardInterrupt
            return function(*arguments)
        finally:
            self.waiting = False


def as_cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def column_names(plan: Plan) -> dict[Measure, str]:
    """A measure goes by its key, unless the plan reads that key in several ways."""
    keys = [measure.of for measure in plan.measures]
    return {
        each: each.of if keys.count(each.of) == 1 or not each.over else f"{each.over} {each.of}"
        for each in plan.measures
    }


class Signoff:
    """One run of a plan, whose folder is the current one. `home` is the folder where the command was given."""

    def __init__(self, plan: Plan, args: SignoffArgs, home: Path) -> None:
        self.plan, self.args, self.home, self.players = plan, args, home, find_players(plan)
        self.conditions = {name: Condition(plan, name, self.players) for name in plan.conditions}
        count = len(plan.requirements) * len(plan.conditions)
        self.checks = [Check(need, name, plan.delta, count) for name in plan.conditions for need in plan.requirements]
        self.columns = column_names(plan)
        self.compared = list(
            dict.fromkeys((need.baseline, need.measure) for need in plan.requirements if need.baseline)
        )
        self.counted = dict.fromkeys(plan.conditions, 0)
        self.warnings: dict[str, None] = {}  # in order, and once each
        self.interruption, self.stopped, self.seconds = Interruption(), "", 0.0

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings[text] = None
            tell(f"warning: {text}.")

    def checks_in(self, condition: Condition) -> list[Check]:
        return [check for check in self.checks if check.condition == condition.name]

    def prepare(self, workers: Workers) -> None:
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

    def header(self) -> list[str]:
        own = ["condition", "episode", "seed", "length"]
        measures = [f"info {name}" if name in own else name for name in self.columns.values()]
        compared = [f"{self.columns[measure]} of {baseline}" for baseline, measure in self.compared]
        return [*own, *map(as_cell, [*measures, *compared])]

    def doubt(self, condition: Condition, doubt: Doubt, player: str | None = None) -> None:
        """Void the checks that this player takes part in, unless the plan takes the assumption on."""
        if doubt.key in self.plan.assumed:
            condition.doubts[doubt] = None
            return
        for check in self.checks_in(condition):
            if player in (None, check.need.baseline):
                check.cancel(doubt.text(as_plan_line))

    def count(self, condition: Condition, checks: list[Check], outcomes: Outcomes) -> list[Any]:
        """Give the next episode to the checks, and return its row. Baselines that no check needs are ignored,
        because whether they were played depends on how far ahead the workers were."""
        number, played = self.counted[condition.name], dict[str | None, Outcome]()
        for player in self.needed(checks):
            name = self.players[player].candidate.name
            if isinstance(outcome := outcomes[player], str):
                raise RunError(f"episode {number} of {name} in {condition.name} failed: {outcome}")
            played[player] = outcome
            if outcome.forbidden:
                self.doubt(condition, forbidden_by(name), player)
        own = played[None]
        for check in checks:
            if any(outcome.cut for outcome in played.values()):
                check.cancel(cut_short(condition.course.horizon))
            other = played.get(check.need.baseline) if check.need.baseline else None
            total = check.read(own, f"episode {number}")
            check.count(total, check.read(other, f"the baseline's episode {number}") if other else None)
        self.counted[condition.name] += 1
        condition.marks.append(own.mark)
        row = [as_cell(condition.name), number, own.seed, own.length, *own.totals.values()]
        return row + [played[name].totals[measure] if name in played else None for name, measure in self.compared]

    def needed(self, checks: list[Check]) -> list[str | None]:
        return list(dict.fromkeys([None, *(check.need.baseline for check in checks if check.wants_episodes)]))

    def play_condition(self, condition: Condition, workers: Workers, table: Any) -> None:
        checks, most, wait_for = self.checks_in(condition), self.plan.max_episodes, self.interruption.wait_for
        wait_for(switch_to, workers, condition.name)
        stream = outcomes_in_order(workers, condition.course, most, functools.partial(self.needed, checks))
        start, told, name = time.perf_counter(), time.perf_counter(), condition.name
        with contextlib.closing(stream), tqdm(desc=name, total=most, leave=False, disable=None, unit="episode") as bar:
            while (undecided := sum(check.wants_episodes for check in checks)) and self.counted[name] < most:
                table.writerow(self.count(condition, checks, wait_for(next, stream)))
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
        if condition.one_scenario and len({*condition.marks, *(trial.mark for trial in condition.trials)}) == 1:
            self.doubt(condition, ONE_SCENARIO)
        for other in self.conditions.values():
            if condition.is_just_like(other):
                fault = f"the conditions {other.name} and {condition.name} gave the very same episodes"
                self.doubt(condition, Doubt("allow_same_conditions", fault, "See that their arguments take effect"))
        for check in self.checks_in(condition):
            check.check_strictness()

    def play_all(self, workers: Workers, file: Any) -> int:
        """Returns the exit code if the run was stopped, and otherwise 0."""
        table = csv.writer(file)
        table.writerow(self.header())
        try:
            for condition in self.conditions.values():
                with like_a_worker():
                    self.play_condition(condition, workers, table)
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
            return 128 + (self.interruption.number or signal.SIGINT)
        except (Exception, SystemExit) as error:
            self.stopped = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            tell(f"error: {self.stopped}.")
            return 1
        return 0

    def replay_command(self, condition: str, number: int) -> str:
        """For a POSIX shell in any folder. A name follows an equals sign, so that it is never read as a flag."""
        plan, script = self.plan, Path(__file__).resolve().parents[2] / "certify.py"
        given = dict(policy=self.args.policy and plan.policy, env_id=self.args.env_id, condition=condition)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
        words = [sys.executable, script, "signoff", plan.path, *flags, "--seed", plan.seed, "--replay", number]
        modules = [
            name.partition(":")[0] for name in [plan.env_id or "", *(p.candidate.name for p in self.players.values())]
        ]
        elsewhere = self.home != plan.path.parent and any(holds_module(self.home, name) for name in modules)
        return f"cd {shlex.quote(str(self.home))} && " * elsewhere + shlex.join(map(str, words))

    def record(self, words: list[str]) -> dict[str, Any]:
        plan, results = self.plan, []
        for check in self.checks:
            worst = [
                dict(episode=i, value=x, command=self.replay_command(check.condition, i)) for i, x in check.worst()
            ]
            results.append(check.result() | dict(worst=worst))
        verdict = plan_verdict(self.checks)
        verdict = "NOT SHOWN" if self.stopped and verdict == "PASS" else verdict  # its last trial was never played
        conditions = {name: each.facts | dict(episodes=self.counted[name]) for name, each in self.conditions.items()}
        first = next(iter(self.conditions.values())).facts
        env_file, env_sha256 = next(iter(first["sources"].items()), (None, None))
        runtime = {"onnxruntime": sys.modules["onnxruntime"].__version__} if "onnxruntime" in sys.modules else {}
        terms = [term for each in self.conditions.values() for term in each.terms]
        doubts = [
            dataclasses.replace(doubt, fault=f"in {name}, {doubt.fault}")
            for name, each in self.conditions.items()
            for doubt in each.doubts
        ]
        return dict(
            format=FORMAT, script="certify", subject="signoff", verdict=verdict,
            statement=overall_statement(verdict, self.checks, self.stopped), checks=results,
            assumptions=list(dict.fromkeys(terms + assumptions_behind(doubts, plan.assumed))),
            warnings=list(self.warnings), stopped=self.stopped or None,
            delta=plan.delta, seed=plan.seed, max_episodes=plan.max_episodes, **self.players[None].origin,
            baselines=[player.origin for baseline, player in self.players.items() if baseline],
            env_id=first["env_id"], env_path=env_file, env_sha256=env_sha256, conditions=conditions,
            plan=plan.content, plan_path=str(plan.path), plan_sha256=plan.sha256,
            date=datetime.datetime.now(datetime.UTC).isoformat(" ", "seconds"), seconds=round(self.seconds, 3),
            command=shlex.join(["certify.py", "signoff", *words]), folder=str(self.home),
            versions=package_versions() | runtime,
        )  # fmt: skip

    def run(self, folder: Path, words: list[str]) -> tuple[dict[str, Any], int]:
        makers = {name: condition.make_env for name, condition in self.conditions.items()}
        make_stand = functools.partial(Stand, makers, {key: each.candidate for key, each in self.players.items()})
        processes = 0 if "assume_independent" in self.plan.assumed else self.args.workers  # copies may share a stream
        workers = start_workers(processes, make_stand, make_stand())
        with contextlib.closing(workers), watching_for_hangs():
            self.prepare(workers)
            with self.interruption.installed():
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    with open(folder / "episodes.csv", "x", buffering=1, encoding="utf-8", newline="") as file:
                        code = self.play_all(workers, file)
                    write_json(folder / "signoff.json", record := self.record(words))
                    write_bytes(folder / "report.html", signoff_page(record, self.checks))
                except OSError as error:
                    raise Exit(1, f"can't write in {folder}: {error.strerror}.") from None
        return record, code or (0 if record["verdict"] == "PASS" else 3)


def overall_statement(verdict: str, checks: list[Check], stopped: str) -> str:
    def named(wanted: str) -> str:
        places: dict[str, list[str]] = {}
        for check in checks:
            if check.verdict == wanted:
                places.setdefault(check.need.name, []).append(check.condition)
        names = [f"{name} ({', '.join(conditions)})" for name, conditions in places.items()]
        return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")

    parts = ["Every requirement is shown to be met in every condition."] if verdict == "PASS" else []
    parts += [f"The sign-off did not finish, because {stopped}."] if stopped else []
    parts += [f"Shown not to be met: {named('FAIL')}."] if named("FAIL") else []
    parts += [f"Neither shown nor refuted: {named('NOT SHOWN')}."] if named("NOT SHOWN") else []
    clipped = [check for check in checks if check.verdict == "PASS" and check.need.clip]
    clipped.sort(key=lambda check: -check.clipped)
    parts += [f"In {check.condition}, the {check.need.measure} was {check.clip_note()}." for check in clipped[:5]]
    parts += [f"{len(clipped) - 5} more checks are clipped."] if len(clipped) > 5 else []
    passed = sum(check.verdict == "PASS" for check in checks)
    return " ".join([*parts, f"Checks passed: {passed} of {len(checks)}."])


def holds_module(folder: Path, name: str) -> bool:
    top = name.partition(".")[0]
    return top.isidentifier() and any((folder / file).is_file() for file in (f"{top}.py", f"{top}/__init__.py"))


def with_flags(plan: Plan, args: SignoffArgs, home: Path) -> Plan:
    """The plan as the flags change it. A path that was typed is relative to the current folder."""
    for name in "seed", "workers", "replay":
        if (getattr(args, name) or 0) < 0:
            refuse(f"--{name} must be 0 or more.")
    changes = {name: getattr(args, name) for name in ("policy", "env_id", "seed") if getattr(args, name) is not None}
    if args.policy is not None and (os.path.exists(args.policy) or ":" not in args.policy):
        changes["policy"] = os.path.abspath(args.policy)
    for name in filter(None, (args.policy, args.env_id)):
        module, folders = name.partition(":")[0], {home.resolve(), plan.path.parent.resolve()}
        if ":" in name and sum(holds_module(folder, module) for folder in folders) > 1:
            refuse(f"{name} could be in this folder or in the plan's: rename one of the two modules.")
    return dataclasses.replace(plan, **changes)


def check_out_dir(args: SignoffArgs) -> Path:
    if args.condition is not None:
        refuse("--condition goes with --replay: a sign-off covers all of the plan's conditions.")
    if not args.out_dir:
        refuse("give --out-dir, the folder for the verdict, the episodes and the report.")
    folder = Path(args.out_dir).absolute()
    if any(os.path.lexists(folder / name) for name in FILES):
        refuse(f"{args.out_dir} already holds a sign-off, which is never overwritten: choose another --out-dir.")
    nearest = next(path for path in [folder, *folder.parents] if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        refuse(f"--out-dir: {nearest} is not a folder that can be written in.")
    return folder


def replay_episode(plan: Plan, args: SignoffArgs, number: int) -> str:
    """The steps and totals of one episode, for the policy and each baseline."""
    names = list(plan.conditions)
    name = names[0] if args.condition is None and len(names) == 1 else args.condition or ""
    if name not in names:
        refuse(f"--replay needs --condition with one of the plan's. {did_you_mean(name, names)}")
    players, lines, played = find_players(plan), [], []
    condition = Condition(plan, name, players)
    refuse_open(condition.unsettled)
    with contextlib.closing(condition.make_env()) as env, like_a_worker():
        for candidate in (player.candidate for player in players.values()):
            log = StepLog(env, condition.course.keys)
            outcome = condition.course.outcome(log, candidate.acting_in(env), "signoff", number)
            totals = {name: outcome.totals[measure] for measure, name in column_names(plan).items()}
            played.append(dict(policy=candidate.name, seed=outcome.seed, length=outcome.length, totals=totals))
            lines.append(f"{candidate.name}, episode {number} in {name}, seed {outcome.seed}")
            lines += log.lines
            lines.append(", ".join(f"{key} {total!r}" for key, total in totals.items()) + "\n")
    return json.dumps(played, indent=2) if args.json else "\n".join(lines)


def cli(words: list[str]) -> int:
    args, home = tyro.cli(SignoffArgs, args=words, prog="certify.py signoff"), Path.cwd()
    plan, code = with_flags(read_plan(Path(args.plan)), args, home), 0
    folder = check_out_dir(args) if args.replay is None else home
    sys.path.insert(0, str(home))  # for a module that is not beside the plan, whose folder will come first
    with explained_failures(), contextlib.chdir(plan.path.parent), contextlib.redirect_stdout(sys.stderr):
        if args.replay is not None:
            text = replay_episode(plan, args, args.replay)
        else:
            record, code = Signoff(plan, args, home).run(folder, words)
            where = f"The report is {Path(args.out_dir or '', 'report.html')}."
            text = json.dumps(record, indent=2, allow_nan=False) if args.json else f"{signoff_lines(record)}\n{where}"
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the files and the exit code still count
        drop_output()
    return code
