"""What a sign-off asks, the seed that follows from it, and the log of earlier tries beside the plan."""

import dataclasses
import datetime
import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from typing import Any

from pb_certify.errors import refuse
from pb_certify.signoff.checks import Check
from pb_certify.signoff.plan import Plan, Requirement

LOG = "signoff-tries.jsonl"
KEYS = "id date plan policy controller question seed delta requirements episodes_file verdict failed".split()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def question_of(plan: Plan, tested: Any) -> str:
    """A hash of what is tested and of what it must meet. Names, paths and the number of episodes are no part of it."""
    needs = [dataclasses.astuple(dataclasses.replace(need, name="", place="")) for need in plan.requirements]
    world = plan.env_id, plan.env_kwargs, list(plan.conditions.values()), plan.max_episode_steps
    wiring = {repr(plan.onnx_settings(need.baseline)) for need in plan.requirements} | {repr(plan.onnx_settings(None))}
    return digest(tested, sorted(map(repr, needs)), plan.delta, world, sorted(wiring))


def in_words(need: Requirement) -> str:
    return f"{need.quantity} is {need.target}"


def entry_in(line: bytes) -> dict[str, Any]:
    try:
        entry = json.loads(line)
        if not 0 < entry["delta"] < 1:
            raise ValueError
        failed = [(str(text), str(condition)) for text, condition in entry["failed"]]
        return {key: entry[key] for key in KEYS} | dict(failed=failed)
    except (ValueError, KeyError, TypeError):  # a damaged line may have been a try
        return dict.fromkeys(KEYS) | dict.fromkeys(["id", "question"], digest(line)) | dict(failed=[])


class Try:
    """It is logged before its first episode counts, and again with its verdict, so one that was killed is listed."""

    def __init__(self, plan: Plan, question: str, controller: str | None, episodes_file: str | None = None) -> None:
        self.path, self.date = plan.path.with_name(LOG), datetime.datetime.now(datetime.UTC).isoformat(" ", "seconds")
        needs = [in_words(need) for need in plan.requirements]
        own = uuid.uuid4().hex, self.date, plan.path.name, plan.policy, controller, question, plan.seed, plan.delta
        self.entry: dict[str, Any] = dict(zip(KEYS, [*own, needs, episodes_file, None, []], strict=True))
        try:
            self.log(None)
        except OSError as error:
            refuse(f"can't log this try in {self.path}: {error.strerror}. Put the plan in a folder that can take it.")

    def log(self, verdict: str | None, checks: Sequence[Check] = ()) -> None:
        failed = [(in_words(check.need), check.condition) for check in checks if check.verdict == "FAIL"]
        with open(self.path, "a+b") as file:
            cut_off = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * cut_off + json.dumps(self.entry | dict(verdict=verdict, failed=failed)).encode() + b"\n")

    def is_related(self, other: dict[str, Any]) -> bool:
        own = self.entry
        alike = other["plan"] == own["plan"] or (own["controller"] and other["controller"] == own["controller"])
        return other["plan"] is None or bool(alike and bool(other["episodes_file"]) == bool(own["episodes_file"]))

    def facts(self) -> dict[str, Any]:
        """For the record: the other tries of this plan or controller. Runs with one question and seed are one test,
        and are listed once for each result. A try whose delta is lost counts with the largest of the others."""
        lines = filter(bytes.strip, self.path.read_bytes().splitlines())
        entries = {entry["id"]: entry for entry in map(entry_in, lines) if self.is_related(entry)}
        entries.pop(self.entry["id"], None)
        others = {(each["question"], each["seed"], each["verdict"], *each["failed"]): each for each in entries.values()}
        own = self.entry["question"], self.entry["seed"]
        earlier = [entry | dict(same_test=key[:2] == own) for key, entry in others.items()]
        deltas = [*({key[:2]: entry["delta"] for key, entry in others.items()} | {own: self.entry["delta"]}).values()]
        risk = min(1.0, sum(delta or max(filter(None, deltas)) for delta in deltas))
        return dict(date=self.date, question=own[0], tries=len(deltas), delta_over_tries=risk, earlier=earlier)
