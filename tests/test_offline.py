"""improve_offline.py: what it learns, what it saves, and what it refuses."""

import csv
import hashlib
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from certify_helpers import FIXTURES, run_fixture, save_steps, ward_steps, write  # noqa: F401
from helpers import ROOT, finish, load, read_json, snapshot, start

import certify
import improve_offline
from benchmark import sepsis_logs
from benchmark.offline_coverage import LOGGING, as_log, ward
from benchmark.sepsis_value import saved_probabilities, true_value

LIMITS = ("--return-min", 0, "--return-max", 1)


def improve(path, folder="run"):
    return "improve", path, "--run-dir", folder


def table_in(folder):
    with open(Path(folder) / "action_probabilities.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def named(steps, states, actions):
    return steps | {"state": np.array(states)[steps["state"]], "action": np.array(actions)[steps["action"]]}


def test_it_finds_a_better_policy_and_saves_what_it_certified(run):
    certificate = run(*improve(save_steps(ward_steps(6_000))), *LIMITS, "--delta", 0.001)
    policy, process = certify.load_policy("run"), ward(0.1)
    value = process.value(process.probabilities_of(policy))
    assert process.value(LOGGING) < certificate["lower_bound"] < value and certificate["verdict"] == "PASS"
    assert (
        certificate["learning_episodes"] == 2_400 and certificate["episodes"] + certificate["pilot_episodes"] == 3_600
    )
    assert 0.45 < certificate["overlap"]["effective_sample_size"] / 3_600 < 0.7
    assert certificate == read_json(Path("run/certificate.json"))
    assert certificate["policy_sha256"] == hashlib.sha256(Path("run/policy.pt").read_bytes()).hexdigest()
    header, *rows = table_in("run")
    assert header == ["state", "learning_visits", "action 0", "action 1"]
    assert np.array_equal(np.array(rows)[:, 2:].astype(float), policy.probabilities)
    random.seed(0)
    assert np.mean([policy(1, {}) for _ in range(4_000)]) == pytest.approx(policy.chances(1)[1], abs=0.03)


def test_advantages_match_a_calculation_by_hand():
    """V(1) = 1/2 and V(0) = 1/3. The episodes are 0 -> 1 -> pays 1, 0 -> 1 -> pays 0, and 0 -> pays 0."""
    columns = dict(episode=[0, 0, 1, 1, 2], step=[0, 1, 0, 1, 0], state=[0, 1, 0, 1, 0], action=[1, 1, 1, 0, 0])
    log = as_log({name: np.array(values) for name, values in (columns | {"reward": [0, 1.0, 0, 0, 0]}).items()})
    expected = [[-1 / 3 / 41, 2 / 6 / 42], [-0.5 / 41, 0.5 / 41], [0, 0]]
    assert improve_offline.shrunk_advantages(log) == pytest.approx(np.array(expected))


def test_the_policy_does_not_depend_on_the_rewards_unit():
    steps = ward_steps(500)
    tables = [improve_offline.learn(as_log(steps | {"reward": steps["reward"] * unit}))[0] for unit in (1, 1e-4)]
    assert tables[0] == pytest.approx(tables[1])


def test_the_order_of_the_rows_changes_no_file(run):
    steps = ward_steps(200)
    run(*improve(save_steps(steps), "a"), "--return-min", 0)
    run(*improve(save_steps({name: column[::-1] for name, column in steps.items()}), "b"), "--return-min", 0)
    assert sorted(snapshot(Path("a")).values()) == sorted(snapshot(Path("b")).values())


def test_a_threshold_takes_over_the_verdict(run):
    path = save_steps(ward_steps(500, benefit=0))
    assert "is not shown to be better" in run.text(*improve(path, "a"), *LIMITS, code=3)
    certificate = run(*improve(path, "b"), *LIMITS, "--threshold", 0.3)
    assert (certificate["verdict"], certificate["improvement"]["verdict"]) == ("PASS", "NOT SHOWN")


def test_estimated_probabilities_give_a_policy_and_no_verdict(run):
    steps = ward_steps(2_000)
    del steps["behavior_prob"]
    certificate = run(*improve(save_steps(steps)), *LIMITS, "--estimate-behavior")
    assert (certificate["lower_bound"], certificate["verdict"]) == (None, None)
    assert (certify.load_policy("run").probabilities[:3, 1] > LOGGING[:3, 1]).all()


def test_names_work_as_states_and_actions_and_stay_text_in_the_table(run):
    states, actions = ["=1+1", "@ward;=2", "sévère"], ["-wait", "treat"]
    run(*improve(save_steps(named(ward_steps(300), states, actions))), "--return-min", 0)
    header, *rows = table_in("run")
    assert header[2:] == ["action -wait", "action treat"]
    assert [row[0] for row in rows] == ["'=1+1", "'@ward;=2", "sévère", "(any other)"]
    policy = certify.load_policy("run")
    assert policy("sévère", {}) in actions
    with pytest.raises(KeyError, match="mild"):
        policy("mild", {})
    assert "are names" in run.refusal("policy", "run", "--env-id", "FrozenLake-v1")
    later = save_steps(named(ward_steps(300, seed=1), states, actions))
    assert run("logs", later, "--policy", "run", "--return-min", 0)["lower_bound"] > 0.5


def test_new_logs_can_certify_the_policy_and_its_own_can_not(run):
    run(*improve(save_steps(ward_steps(300))), "--return-min", 0)
    assert "learned from log.csv" in run.refusal("logs", "log.csv", "--policy", "run")
    steps = ward_steps(300, seed=1)
    steps["target_prob"] = certify.load_policy("run").probabilities[steps["state"], steps["action"]]
    saved, given = run("logs", save_steps(steps), "--policy", "run"), run("logs", "log.csv")
    assert saved["overlap"] == pytest.approx(given["overlap"])


@pytest.mark.parametrize(
    "states, cause",
    [(["0", "1", "2x"], "mixes names and numbers"), (["0", "1", "2.5"], "not a whole number"),
     (["mild", "bad", "Mild."], "Spell it one way"), (["0", "1", ""], "empty"), (["a", "b", "N/A"], "'N/A'")],
)  # fmt: skip
def test_doubtful_states_are_refused(run, states, cause):
    message = run.refusal(*improve(save_steps(named(ward_steps(100), states, [0, 1]))))
    assert "column 'state'" in message and cause in message


def test_what_can_not_be_done_or_saved_is_refused(run, monkeypatch):
    assert "at least 35" in run.refusal(*improve(save_steps(ward_steps(34))))
    path = save_steps(ward_steps(35))
    assert "can't write" in run.refusal(*improve(path, write("", "a file") + "/run"))
    assert run(*improve(path), "--return-min", 0)["episodes"] == 1
    before = snapshot(Path("run"))
    assert "already holds a run" in run.refusal(*improve(path)) and snapshot(Path("run")) == before
    monkeypatch.setattr(improve_offline, "MOST_PAIRS", 5)
    assert "limit of 5 pairs" in run.refusal(*improve(path, "other"))


def test_an_edited_table_is_noticed(run):
    saved = load(FIXTURES / "policy.pt")
    for table, cause in (saved["weights"]["probabilities"].flip(1), "differ"), (torch.ones(4, 2), "not probabilities"):
        torch.save(saved | {"weights": {"probabilities": table}}, "policy.pt")
        assert cause in run.refusal("policy", "policy.pt", "--env-id", "FrozenLake-v1")


def test_the_sample_log_still_gives_the_sample_files(tmp_path):
    """As a user starts it, with only certify.py beside it."""
    for source in ROOT / "certify.py", ROOT / "improve_offline.py", FIXTURES / "log.csv":
        shutil.copy(source, tmp_path)
    words = *improve("log.csv")[1:], *LIMITS
    finish(start(tmp_path / "improve_offline.py", *words, env={"PYTHONPATH": ""}), code=3)
    ours, sample = read_json(Path("run/certificate.json")), read_json(FIXTURES / "certificate.json")
    assert sample.keys() <= ours.keys() and ours["lower_bound"] == pytest.approx(sample["lower_bound"])
    assert certify.load_policy("run").probabilities == pytest.approx(certify.load_policy(FIXTURES).probabilities)
    assert [row[:2] for row in table_in("run")] == [row[:2] for row in table_in(FIXTURES)]


def test_logs_of_the_clinicians_give_a_policy_that_is_truly_better(run):
    sepsis_logs.main(sepsis_logs.Args(Path("log.csv.gz"), episodes=50_000))
    certificate = run(*improve("log.csv.gz"), "--return-min", 0, "--delta", 0.001)
    value = true_value(saved_probabilities(Path("run")))
    assert value > 0.7818 + 0.003 and value - 0.03 < certificate["lower_bound"] < value
