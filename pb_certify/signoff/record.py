"""What signoff.json holds."""

import dataclasses
import datetime
import sys
from collections.abc import Callable
from typing import Any

from pb_certify.certificate.doubts import assumptions_behind
from pb_certify.files import FORMAT, package_versions
from pb_certify.signoff.checks import Check, plan_verdict
from pb_certify.signoff.run import Signoff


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


def record_of(run: Signoff, replay_command: Callable[[str, int], str]) -> dict[str, Any]:
    """`replay_command` gives the command that plays a condition's episode again."""
    plan, results = run.plan, []
    for check in run.checks:
        worst = [dict(episode=i, value=x, command=replay_command(check.condition, i)) for i, x in check.worst()]
        results.append(check.result() | dict(worst=worst))
    verdict = plan_verdict(run.checks)
    verdict = "NOT SHOWN" if run.stopped and verdict == "PASS" else verdict  # its last trial was never played
    conditions = {name: each.facts | dict(episodes=run.counted[name]) for name, each in run.conditions.items()}
    first = next(iter(run.conditions.values())).facts
    env_file, env_sha256 = next(iter(first["sources"].items()), (None, None))
    runtime = {"onnxruntime": sys.modules["onnxruntime"].__version__} if "onnxruntime" in sys.modules else {}
    terms = [term for each in run.conditions.values() for term in each.terms]
    doubts = [
        dataclasses.replace(doubt, fault=f"in {name}, {doubt.fault}")
        for name, each in run.conditions.items()
        for doubt in each.doubts
    ]
    return dict(
        format=FORMAT, script="certify", subject="signoff", verdict=verdict,
        statement=overall_statement(verdict, run.checks, run.stopped), checks=results,
        assumptions=list(dict.fromkeys(terms + assumptions_behind(doubts, plan.assumed))),
        warnings=list(run.warnings), stopped=run.stopped or None,
        delta=plan.delta, seed=plan.seed, max_episodes=plan.max_episodes, **run.players[None].origin,
        baselines=[player.origin for baseline, player in run.players.items() if baseline],
        env_id=first["env_id"], env_path=env_file, env_sha256=env_sha256, conditions=conditions,
        plan=plan.content, plan_path=str(plan.path), plan_sha256=plan.sha256,
        date=datetime.datetime.now(datetime.UTC).isoformat(" ", "seconds"), seconds=round(run.seconds, 3),
        versions=package_versions() | runtime,
    )  # fmt: skip
