"""certify.py policy and load_policy: saved policies of every script, users' functions, and what is refused."""

import hashlib
import json
import pickle
import sys
from pathlib import Path

import certify_agents
import gymnasium as gym
import numpy as np
import pytest
import torch
from certify_helpers import FIXTURES, run_fixture, write  # noqa: F401
from helpers import finish, load, start, train

import certify
from pb_certify.policies.spaces import describe_space
from pb_certify.training.run import Run

REACH, PICK, PAYING = "toy_envs:Reach-v0", "toy_envs:Pick-v0", "certify_agents:Paying-v0"
FEW = ("--episodes", 60, "--workers", 0)


def function(name, env_id=REACH):
    return "policy", f"certify_agents:{name}", "--env-id", env_id, *FEW


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return train(
        "sac_baseline", tmp_path_factory.mktemp("run"), env_id="Pendulum-v1", max_episode_steps=5, total_timesteps=120
    )


def edited(folder, **changes):
    torch.save(load(folder / "policy.pt") | changes, "edited.pt")
    return "edited.pt"


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, env_id, kwargs",
    [
        ("pb_sac_continuous", REACH, {}),
        ("pb_sac_discrete", PICK, {"mask": "admissible_actions"}),
        ("sac_baseline", "certify_agents:Nested-v0", {}),
        ("sac_baseline", PICK, {"table": False}),
        ("dqn_baseline", PICK, {"table": False}),
        ("dqn_baseline", "Blackjack-v1", {}),
        ("ppo_baseline", "certify_agents:Nested-v0", {}),
        ("ppo_baseline", PICK, {}),
    ],
)
def test_a_loaded_policy_acts_as_the_trained_one_and_is_certified(run, monkeypatch, script, env_id, kwargs):
    trained, save = [], Run.save_policy
    monkeypatch.setattr(Run, "save_policy", lambda self: (trained.append(self.deployed()), save(self)))
    small = dict(preset="auto", total_timesteps=200, pb_update_freq=0, eval_frequency=0)
    folder = train(script, Path("run"), env_id=env_id, env_kwargs=kwargs, **small)
    policy, env = certify.load_policy(folder), gym.make(env_id, **kwargs)
    with torch.no_grad():
        for obs, info in (env.reset(seed=seed) for seed in range(40)):
            action = policy(obs, info)
            assert np.array_equal(action, trained[0].act(obs, info)) and action in env.action_space
    certificate = run("policy", folder, "--env-id", env_id, *FEW, "--reward-min", -1)
    assert certificate["floor"] < certificate["lower_bound"] < certificate["mean_return"]
    assert certificate["policy_sha256"] == hashlib.sha256((folder / "policy.pt").read_bytes()).hexdigest()
    assert certificate["env_kwargs"] == kwargs and "although" not in certificate["statement"]


@pytest.mark.slow
def test_the_saved_environment_is_used_and_its_conditions_can_change(run, pendulum):
    usual, heavy = run("policy", pendulum, *FEW), run("policy", pendulum, *FEW, "--env-kwargs", '{"g": 50}')
    assert (usual["env_id"], usual["horizon"], usual["episodes"], usual["pilot_episodes"]) == ("Pendulum-v1", 5, 60, 20)
    assert heavy["mean_return"] < usual["mean_return"] - 1 and '{"g": 50}' in heavy["statement"]
    assert usual["floor_source"] == "clipped" and "clipped as max(return, -" in usual["statement"]


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"env_id": "no_such_module:Pendulum-v1"}, "give it as --env-id"),
        ({"from_env_fn": True}, "--env-id"),
        ({"wrappers": ["NormalizeObservation", "TimeLimit"]}, "NormalizeObservation"),
        ({"layers": ["Linear", "Tanh", "Linear", "ReLU", "Linear"]}, "module:function"),
        ({"layers": ["Linear", "GELU", "Linear", "ReLU", "Linear"]}, "GELU"),
        ({"scaling": "clip"}, "actions differ"),
        ({"weights": {}}, "can't be rebuilt"),
        ({"format": 2}, "newer release"),
    ],
)
def test_a_file_that_can_not_be_run_as_it_was_trained_is_refused(run, pendulum, changes, cause):
    assert cause in run.refusal("policy", edited(pendulum, **changes), *FEW)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_cut_off_and_foreign_files_are_refused_and_run_no_code(run, pendulum):
    for content in (pendulum / "policy.pt").read_bytes()[:-200], b"text", pickle.dumps(Trap()):
        assert "cut off, damaged" in run.refusal("policy", write(content, "policy.pt"))
    assert "cut off, damaged" in run.refusal("policy", edited(pendulum, script=Trap()))
    assert "holds no policy" in run.refusal("policy", pendulum / "checkpoint.pt")
    assert "does not exist" in run.refusal("policy", "nowhere")


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--env-id", "CartPole-v1"], "the policy's observations are Box"),
        (["--env-id", "Pendulun-v1"], "Did you mean Pendulum-v1"),
        (["--env-kwargs", "g=2"], "JSON object"),
        (["--env-kwargs", '{"mass": 2}'], "mass"),
        (["--threshold", -100], "needs the lowest possible return"),
        (["--quantile", 0.01], "at least 299"),
        (["--return-max", 0], "Unrecognized options: --return-max"),
    ],
)
def test_bad_settings_are_refused(run, pendulum, words, cause):
    assert cause in run.refusal("policy", pendulum, *FEW, *words)


def test_other_action_bounds_are_refused(run, pendulum):
    wide = describe_space(gym.spaces.Box(-2, 2, (1,), np.float64))
    assert "the policy's actions are" in run.refusal("policy", edited(pendulum, action_space=wide), *FEW)


@pytest.mark.parametrize(
    "words, cause",
    [
        (function("raises"), "raised KeyError in line"),
        (function("raises_rarely"), "ZeroDivisionError"),
        (function("outside"), "returned [2, 0], which is not an action"),
        (function("fraction", PICK), "returned 5.5"),
        (function("with_state", PICK), "the action alone"),
        (function("absent"), "can't import"),
        (function("own_generator"), "name a function"),
        (("policy", "certify_agents:right"), "needs --env-id"),
        (("policy", "agent.py:act"), "my_agent:act"),
    ],
)
def test_a_faulty_function_is_refused(run, words, cause):
    assert cause in run.refusal(*words, "--out", "c.json")


@pytest.mark.parametrize("reward, cause", [("nan", "a reward of nan"), ("text", "ValueError")])
def test_a_failing_environment_ends_with_exit_code_1(run, reward, cause):
    assert run.text(*function("dice", PAYING), "--env-kwargs", json.dumps({"reward": reward}), code=1) == ""
    assert cause in run.errors


def test_a_return_that_overflows_gives_no_certificate(run):
    assert run.text(*function("dice", PAYING), "--env-kwargs", '{"reward": "1e308"}', code=1) == ""
    assert "inf for 'return'" in run.errors


@pytest.mark.slow
def test_a_function_in_the_current_folder_gets_a_verdict(run, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    write("from certify_agents import right", "mine.py")
    words = "policy", "mine:right", "--env-id", PICK, *FEW, "--env-kwargs", '{"end_chance": 0}', "--reward-min", 0
    certificate = run(*words, "--threshold", 18, "--max-episode-steps", 19)
    assert (certificate["mean_return"], certificate["horizon"], certificate["verdict"]) == (19, 19, "PASS")
    assert run(*words, "--threshold", 19.5, code=3)["verdict"] == "NOT SHOWN"


@pytest.mark.slow
def test_a_policy_that_draws_random_numbers_gets_the_same_certificate_from_any_workers(run):
    alone, shared = run(*function("dice")), run(*function("dice"), "--workers", 2)
    assert alone["files"].items() <= shared["files"].items()  # a worker also loads what pytest has imported here
    assert alone | {key: shared[key] for key in ("date", "files")} == shared and "although" not in alone["statement"]
    assert alone["mean_return"] != run(*function("dice"), "--seed", 2)["mean_return"]


def test_a_policy_that_carries_state_puts_an_assumption_in_the_statement(run):
    statement = run(*function("remembers"), "--assume-independent")["statement"]
    assert "although one seed gave two different episodes" in statement


def test_a_reward_below_the_declared_least_is_not_hidden(run):
    words = *function("dice", PAYING), "--env-kwargs", '{"reward": "-2"}', "--reward-min", -1
    assert "returned -10, below the lowest possible return of -5" in run(*words, code=3)["statement"]


@pytest.mark.slow
def test_the_episodes_are_distinct_and_none_of_a_training_run(run):
    seeds = certify_agents.Paying.seeds
    seeds.clear()
    train("pb_sac_continuous", Path("run"), env_id=PAYING, total_timesteps=160, seed=1)
    used = set(seeds)
    seeds.clear()
    run("policy", "run", "--env-id", PAYING, *FEW, "--seed", 1)
    once = {seed for seed in seeds if seeds.count(seed) == 1}  # each trial is played twice, as are five episodes
    assert len({seed for seed in once if seed > 2}) == 75 and used & set(seeds) <= {0, 1, 2, 2**63 - 1}


@pytest.mark.slow
def test_the_sample_of_a_learned_policy_runs_on_sepsis_with_the_published_floor(run):
    assert "--env-id" in run.refusal("policy", FIXTURES)
    certificate = run("policy", FIXTURES, "--env-id", "Sepsis/ICU-Sepsis-v2", *FEW, "--threshold", 0.5)
    assert (certificate["floor"], certificate["floor_source"], certificate["method"]) == (
        0,
        "environment",
        "clopper-pearson",
    )
    assert "the environment's Discrete(4, start=-2)" in run.refusal("policy", FIXTURES, "--env-id", PICK)


@pytest.mark.slow
def test_a_worker_whose_environment_differs_is_refused(run):
    words = *function("dice", "certify_agents:Drawn-v0"), "--allow-changed-rewards"
    assert "two copies of the environment gave different" in run.refusal(*words, "--workers", 1)


@pytest.mark.slow
def test_a_policy_that_defers_needs_the_logging_action_and_a_simulator_tests_its_table_alone(run):
    torch.save(load(FIXTURES / "policy.pt") | {"defers": True}, "policy.pt")
    with pytest.raises(ValueError, match="logging_action"):
        certify.load_policy("policy.pt")(0, {})
    assert "its table alone" in run("policy", "policy.pt", "--env-id", "Sepsis/ICU-Sepsis-v2", *FEW)["statement"]


@pytest.mark.slow
def test_a_controller_that_saves_its_notes_when_it_is_collected_gets_to_do_so():
    Path("noting.py").write_text(
        "class Agent:\n"
        "    def __init__(self):\n"
        "        self.itself = self\n"
        "    def __call__(self, obs, info):\n"
        "        return 0\n"
        "    def __del__(self, write=open('notes.txt', 'wb', buffering=0).write):\n"
        "        write(b'saved')\n"
        "act = Agent()\n"
    )
    finish(start("certify", *"policy noting:act --env-id CartPole-v1 --episodes 20 --reward-min 0 --workers 0".split()))
    assert b"saved" in Path("notes.txt").read_bytes()
