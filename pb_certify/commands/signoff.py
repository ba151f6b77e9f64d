"""`certify.py signoff`: from a plan of requirements to a verdict, a table of episodes and a report."""

import contextlib
import dataclasses
import functools
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import tyro

from pb_certify.commands.exits import exit_codes
from pb_certify.commands.output import drop_output
from pb_certify.errors import RunError, refuse
from pb_certify.files import write_bytes, write_json
from pb_certify.signoff.plan import Plan, did_you_mean, read_plan
from pb_certify.signoff.record import record_of
from pb_certify.signoff.replay import replay_episode
from pb_certify.signoff.report import signoff_lines, signoff_page
from pb_certify.signoff.run import Signoff
from pb_certify.signoff.table import EpisodeTable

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


def replay_command(plan: Plan, args: SignoffArgs, home: Path, condition: str, number: int) -> str:
    """For a POSIX shell in any folder. A name follows an equals sign, so that it is never read as a flag."""
    script = Path(__file__).resolve().parents[2] / "certify.py"
    given = dict(policy=args.policy and plan.policy, env_id=args.env_id, condition=condition)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
    words = [sys.executable, script, "signoff", plan.path, *flags, "--seed", plan.seed, "--replay", number]
    names = filter(None, [plan.env_id, plan.policy, *(need.baseline for need in plan.requirements)])
    elsewhere = home != plan.path.parent and any(holds_module(home, name.partition(":")[0]) for name in names)
    return f"cd {shlex.quote(str(home))} && " * elsewhere + shlex.join(map(str, words))


def replay(plan: Plan, args: SignoffArgs, number: int) -> str:
    names = list(plan.conditions)
    name = names[0] if args.condition is None and len(names) == 1 else args.condition or ""
    if name not in names:
        refuse(f"--replay needs --condition with one of the plan's. {did_you_mean(name, names)}")
    played, lines = replay_episode(plan, name, number)
    return json.dumps(played, indent=2) if args.json else "\n".join(lines)


def sign_off(plan: Plan, args: SignoffArgs, home: Path, folder: Path, words: list[str]) -> tuple[dict[str, Any], int]:
    """Write the three files. Returns the record and the exit code. `home` is where the command was given."""
    run = Signoff(plan)
    with run.prepared(args.workers) as workers:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / "episodes.csv", "x", buffering=1, encoding="utf-8", newline="") as file:
                run.play_all(workers, EpisodeTable(plan, file))
            record = record_of(run, functools.partial(replay_command, plan, args, home))
            record.update(command=shlex.join(["certify.py", "signoff", *words]), folder=str(home))
            write_json(folder / "signoff.json", record)
            write_bytes(folder / "report.html", signoff_page(record, run.checks))
        except OSError as error:
            raise RunError(f"can't write in {folder}: {error.strerror}") from None
    if run.stopped:
        return record, 128 + run.interruption.number if run.interruption.number else 1
    return record, 0 if record["verdict"] == "PASS" else 3


def cli(words: list[str]) -> int:
    return main(tyro.cli(SignoffArgs, args=words, prog="certify.py signoff"), words)


@exit_codes()
def main(args: SignoffArgs, words: list[str]) -> int:
    home = Path.cwd()
    plan, code = with_flags(read_plan(Path(args.plan)), args, home), 0
    folder = check_out_dir(args) if args.replay is None else home
    sys.path.insert(0, str(home))  # for a module that is not beside the plan, whose folder will come first
    with contextlib.chdir(plan.path.parent), contextlib.redirect_stdout(sys.stderr):
        if args.replay is not None:
            text = replay(plan, args, args.replay)
        else:
            record, code = sign_off(plan, args, home, folder, words)
            where = f"The report is {Path(args.out_dir or '', 'report.html')}."
            text = json.dumps(record, indent=2, allow_nan=False) if args.json else f"{signoff_lines(record)}\n{where}"
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the files and the exit code still count
        drop_output()
    return code
