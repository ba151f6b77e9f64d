"""Spaces, scales, simulators and command lines as people have them."""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import gymnasium as gym
import habit_envs
import numpy as np
import pytest
import torch
from certify_helpers import run_fixture  # noqa: F401
from helpers import (
    DISCRETE,
    OFF_POLICY,
    PB_SAC,
    ROOT,
    SCRIPTS,
    call,
    column,
    each,
    finish,
    flags,
    load,
    parsed,
    read_json,
    rows,
    set_up,
    settings,
    start,
    train,
)
from test_false_claims import certified, trained

import certify
import dqn_baseline
import pb_sac_discrete
from benchmark import small_mdps
from pb_certify.sim.playing import play

QUICK = dict(policy_lr=0.01, q_lr=0.01, learning_rate=0.01, gamma=0.5, total_timesteps=600, cert_episodes=1)


def mean_return(script, folder, env, **kwargs):
    """Of the saved policy, loaded by its script, which must act as certify.py's loader does."""
    policy, other = importlib.import_module(script).load_policy(folder), certify.load_policy(folder)
    env = gym.make(f"habit_envs:{env}-v0", **kwargs, **({"box": True} if script == "pb_sac_continuous" else {}))
    mask = {"action_mask": env.unwrapped.action_masks()} if env.has_wrapper_attr("action_masks") else {}

    def act(obs, info):
        assert np.array_equal(action := policy(obs, mask), other(obs, mask))
        return action

    return np.mean([sum(play(env, act, seed, 4).rewards) for seed in range(40)])


@pytest.mark.slow
@pytest.mark.parametrize(("env", "pay"), [("Millions", 1), ("Side", 3e6)], ids=["features", "rewards"])
@each(SCRIPTS)
def test_a_scale_of_millions_is_learned(script, env, pay):
    folder = trained(script, env, env_kwargs={"pay": pay}, **QUICK)
    assert mean_return(script, folder, env, pay=pay) > 3.5 * pay
    assert max(column(folder, "charts/episodic_return")) > 2 * pay  # logs stay raw


@each(OFF_POLICY)
def test_ordinary_scales_are_left_alone(script):
    folder = trained(script, "Side", env_kwargs={"pay": 1_000})
    assert "Normalize" not in load(folder / "policy.pt")["layers"]
    assert load(folder / "checkpoint.pt")["parts"]["agent"]["reward_scale"]["power_of_ten"] == 1


@pytest.mark.slow
@each(DISCRETE)
def test_multi_discrete_and_binary_observations_are_learned(script):
    assert mean_return(script, trained(script, "Counted", **QUICK), "Counted") == 4


@pytest.mark.slow
def test_ppo_learns_masked_multi_discrete_actions(run):
    folder = trained("ppo_baseline", "Dials", **QUICK)
    assert mean_return("ppo_baseline", folder, "Dials") > 3.5
    assert run("policy", folder, *certified("Dials")[2:])["mean_return"] > 3.5


@each(OFF_POLICY)
def test_the_other_scripts_name_ppo_for_those(script, capsys):
    train(script, Path("run"), code=2, env_id="habit_envs:Dials-v0")
    assert "use ppo_baseline.py" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.full_fit
def test_an_environment_that_takes_short_seeds_gets_distinct_ones(run):
    habit_envs.OldSeeds.seeds.clear()
    trained("pb_sac_discrete", "OldSeeds", pb_update_freq=100)
    assert run(*certified("OldSeeds"))["mean_return"] == 4
    seeds = habit_envs.OldSeeds.seeds
    once = {seed for seed in seeds if seeds.count(seed) == 1}  # ten of each test's 80 are played again, to compare
    assert len(once) >= 30 + 500 + 3 * 70 and max(seeds) < 2**31
    _, env = set_up("pb_sac_discrete", env_id="habit_envs:OldSeeds-v0")
    seeds.clear()
    for key in ("train",), ("cycle", 1), ("final", 1):
        for i in range(20_000):
            pb_sac_discrete.reset(env, 1, *key, i)
    assert len(set(seeds)) == 60_000


@pytest.mark.slow
@each(["pb_sac_continuous", "dqn_baseline", "ppo_baseline"])
def test_every_script_trains_with_them(script):
    assert (trained(script, "OldSeeds") / "policy.pt").exists()


def test_a_list_of_legal_actions_under_another_name_is_pointed_out(monkeypatch, capsys):
    reset = habit_envs.Side.reset
    monkeypatch.setattr(habit_envs.Side, "reset", lambda *env, **how: (reset(*env, **how)[0], {"legal_moves": [0]}))
    trained("dqn_baseline", "Side")
    assert capsys.readouterr().err.count("info['legal_moves'] is not read") == 1


@each(SCRIPTS)
def test_a_simulator_with_one_licence_is_enough(run, script):
    folder = trained(script, "Licensed", num_envs=1)
    assert (folder / ("certificate.json" if script in PB_SAC else "policy.pt")).exists()
    assert run("policy", folder, *certified("Licensed")[2:])["lower_bound"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Licensed", "OneWorld"])
def test_a_cycle_then_waits_for_the_end_of_the_training_episode(env):
    folder = trained("pb_sac_discrete", env, pb_update_freq=101, log_frequency=1)
    assert [each["global_step"] for each in rows(folder, "certificates.jsonl")] == [104]
    assert set(column(folder, "charts/episodic_length")) == {4}


@pytest.mark.parametrize("env", ["Licensed", "OneWorld"])
def test_ppo_asks_for_one_copy_where_more_would_clash(env, capsys, monkeypatch):
    monkeypatch.setattr(habit_envs.Licensed, "holder", None)
    assert not trained("ppo_baseline", env, code=2).exists() and "--num-envs 1" in capsys.readouterr().err


@each(SCRIPTS)
def test_an_observation_of_the_wrong_size_is_refused(script, capsys):
    assert (
        not trained(script, "TooFew", code=2).exists() and "4 features declared, and 1 given" in capsys.readouterr().err
    )


@pytest.mark.slow
@each(["dqn_baseline", "pb_sac_discrete"])
def test_a_registered_function_that_wraps_another_id_resumes(script):
    trained(script, "Rewrapped")
    assert call(script, resume="run", total_timesteps=140) == 0


@pytest.mark.parametrize("loader", [certify, dqn_baseline])
def test_a_policy_that_can_not_be_loaded_raises_a_value_error(loader):
    with pytest.raises(ValueError, match="missing does not exist"):
        loader.load_policy("missing")


@each(SCRIPTS)
def test_cost_and_success_are_logged(script):
    folder = trained(script, "Costly")
    assert set(column(folder, "charts/cost")) == {3} and set(column(folder, "charts/is_success")) == {0}


@each(SCRIPTS)
def test_the_policy_is_saved_though_the_environment_fails_after_training(script, monkeypatch):
    module = importlib.import_module(script)
    save_policy = module.Run.save_policy

    def break_and_save(run):
        monkeypatch.setattr(habit_envs.Side, "reset", lambda *_, **__: sys.exit())
        save_policy(run)

    monkeypatch.setattr(module.Run, "save_policy", break_and_save)
    assert (trained(script, "Side", code=int(script in PB_SAC)) / "policy.pt").exists()


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)])
def test_running_out_of_memory_names_the_settings(allocate, monkeypatch, capsys):
    monkeypatch.setattr(dqn_baseline.DQN, "td_loss", lambda *_: allocate())
    trained("dqn_baseline", "Side", code=1)
    assert "out of memory: lower --buffer-size" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hang_is_named_and_one_signal_ends_the_run(tmp_path):
    small = settings("dqn_baseline", env_id="habit_envs:Stuck-v0", run_dir="run")
    (tmp_path / "program.py").write_text(f"import dqn_baseline as d; d.PATIENCE = 1; d.main(d.Args(**{small}))")
    process = start(tmp_path / "program.py", env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"})
    line = next(line for line in process.stdout if "has hung" in line)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert "step has hung" in line and "habit_envs.py" in line and load(Path("run/checkpoint.pt"))["run"]["step"] >= 300


@pytest.mark.slow
def test_a_closed_pipe_ends_neither_training_nor_its_verdict():
    words = flags(**settings("pb_sac_discrete", env_id="habit_envs:Side-v0", run_dir="run", pb_update_freq=0))
    command = [sys.executable, ROOT / "pb_sac_discrete.py", *words, "--return-min", "0", "--threshold", "9"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 3)


def test_no_file_that_we_write_is_locked(monkeypatch):
    """On an SMB share, the lock would block our own writes."""
    locked, lock = [], filelock.FileLock
    monkeypatch.setattr(filelock, "FileLock", lambda path, **how: locked.append(path) or lock(path, **how))
    trained("dqn_baseline", "Side")
    assert len(locked) == 1 and not locked[0].exists()


@each(SCRIPTS)
def test_the_flags_of_a_sweep_and_of_cleanrl_are_taken(script, monkeypatch):
    words = "--track=True --cuda=False --shrink_rewards=false --capture-video True --save-model --num-envs 1 --seed=4"
    args = parsed(script, words, monkeypatch)
    assert (args.track, args.cuda, args.shrink_rewards, args.capture_video, args.seed) == (True, False, False, True, 4)
    assert "cuda" in args.typed and parsed(script, "--track=maybe", monkeypatch) == 2
    assert (parsed(script, "--num-envs=3", monkeypatch) == 2) == (script != "ppo_baseline")


@each(SCRIPTS)
def test_help_is_in_groups_and_shows_the_defaults_of_the_default_command(script, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "120")
    assert parsed(script, "--help", monkeypatch) == 0
    text, args = capsys.readouterr().out, vars(set_up(script)[0])
    assert text.index("main options") < text.index("--total-timesteps") < text.index("learning options")
    assert "seed of every random stream" in text and "--typed" not in text
    shown = {
        name.replace("-", "_"): value
        for name, value in re.findall(r"[│|] --([\w-]+)(?:(?![│|] --).)*?\(default:[\s│|]+([^ )]+)", text, re.DOTALL)
        if name != "preset"
    }
    assert len(shown) > 25 and shown == {name: str(args[name]) for name in shown}


def test_a_sweep_may_give_the_environments_arguments_as_python_writes_them():
    folder = train("sac_baseline", Path("run"), total_timesteps=10, env_kwargs="{'end_chance': False}")
    assert read_json(folder / "config.json")["env_kwargs"] == {"end_chance": False}


def test_the_type_of_multi_discrete_actions_is_kept():
    def env_fn():
        env = gym.make("habit_envs:Dials-v0")
        env.action_space = gym.spaces.MultiDiscrete([2, 3], np.int32, start=[0, 7])
        return env

    folder, info = train("ppo_baseline", Path("run"), env_fn, total_timesteps=10), {"action_mask": [1] * 5}
    for loader in certify, importlib.import_module("ppo_baseline"):
        assert loader.load_policy(folder)(np.float32([0.5]), info).dtype == np.int32


def test_only_cuda_is_taken_unasked(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert set_up("sac_baseline", env_id="Pendulum-v1")[0].device == "cpu"
    assert set_up("sac_baseline", env_id="Pendulum-v1", device="meta", norm_obs=False)[0].device == "meta"


def test_ppo_fills_cleanrls_panels():
    folder = trained("ppo_baseline", "Side", total_timesteps=200, learning_rate=0.002)
    assert column(folder, "charts/learning_rate") == [0.002, 0.001] and len(column(folder, "losses/old_approx_kl")) == 2


@pytest.mark.slow
def test_mujoco_leaves_no_log_in_the_users_folder():
    finish(start("sac_baseline", "--total-timesteps", 2, "--buffer-size", 300, "--run-dir", "run"))
    assert os.listdir() == ["run"] and read_json(Path("run/config.json"))["env_id"] == "HalfCheetah-v5"


def test_a_repeated_sigterm_is_one_request_only_at_first(monkeypatch):
    left = []
    monkeypatch.setattr(os, "_exit", left.append)
    with dqn_baseline.deferred_signals():
        for now in 100, 101, 110:
            monkeypatch.setattr(time, "monotonic", lambda now=now: now)
            signal.raise_signal(signal.SIGTERM)
            assert left == [143] * (now == 110)


@pytest.mark.slow
@each(["pb_sac_discrete", "sac_baseline", "dqn_baseline"])
def test_tables_find_the_far_end_of_a_chain(script):
    few = dict(pb_trajectories=20, cert_episodes=20, pb_workers=0) if script in PB_SAC else {}
    assert small_mdps.trained_score(script, small_mdps.chain(), total_timesteps=30_000, **few) == pytest.approx(1)
