"""--pb-explore: training episodes that act with one draw from the posterior."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import PB_SAC, certificates, column, each, read_json, settings, train, weights

from benchmark import exploration


def explorer_of(script, **changes):
    """An explorer whose buffer holds a few first observations, and the last of those."""
    pb = importlib.import_module(script)
    args, env, _, device = pb.set_up(pb.Args(**settings(script, **changes)), None)
    agent, buffer = pb.make_agent(args, env, device), pb.ReplayBuffer(100, env, device)
    for seed in range(20):
        buffer.add(*(seen := agent.policy.observe(*env.reset(seed=seed))), first=True)
    posterior = {"std": torch.full_like(pb.as_vector(agent.policy.net), args.pb_init_std)}
    return pb.Explorer(agent, buffer, posterior), args, seen


@each(PB_SAC)
def test_that_share_of_episodes_keeps_one_draw_from_the_first_on(script):
    explorer, args, (features, mask) = explorer_of(script, pb_explore=0.25, learning_starts=1_000)
    steady = {}
    for episode in range(40):
        runs = (SimpleNamespace(args=args, episodes=episode, in_episode=step > 0, step=step) for step in range(25))
        actions = {np.asarray(explorer.explore(features, mask, run)).tobytes() for run in runs}
        steady |= {episode: actions.pop()} if len(actions) == 1 else {}
    assert list(steady) == list(range(0, 40, 4)) and len(set(steady.values())) > 1


@each(PB_SAC)
@pytest.mark.parametrize("std", [1e-5, 0.003, 1])
def test_a_draw_moves_the_outputs_by_about_3_however_narrow_the_posterior(script, std):
    explorer, _, _ = explorer_of(script, pb_init_std=std)
    obs, net = explorer.buffer.observations_since(0), explorer.policy.net
    plain = net(obs).detach()
    moved = [(explorer.draw(np.random.default_rng(i)).net(obs) - plain).square().mean().sqrt() for i in range(20)]
    assert 2 < np.median(moved) < 4.5 and torch.equal(net(obs), plain)


@pytest.mark.slow
@each(PB_SAC)
def test_certificates_stay_about_the_posterior_that_was_not_widened(script, tmp_path):
    """Nothing is learned here, so only a leak from the exploring draws could change a certificate or the KL."""
    plain, wide = (train(script, tmp_path / str(x), pb_explore=x, learning_starts=1_000, reward_min=0) for x in (0, 1))
    same = [[each | {"policy_sha256": None} for each in certificates(run)] for run in (plain, wide)]  # it has settings
    assert same[0] == same[1] and torch.equal(weights(plain), weights(wide))
    assert column(plain, "pac_bayes/kl_div") == column(wide, "pac_bayes/kl_div") != []
    assert column(plain, "charts/episodic_return") != column(wide, "charts/episodic_return")


@pytest.mark.slow
def test_a_sparse_task_is_solved_with_exploration_and_not_without(tmp_path):
    small = dict(env_id="toy_envs:Corridor-v0", preset="fast", total_timesteps=800, policy_lr=0.01, q_lr=0.01)
    small |= dict(alpha=0.002, tau=0.1, pb_update_freq=0, cert_episodes=1)
    runs = [train("pb_sac_continuous", tmp_path / str(share), pb_explore=share, **small) for share in (0.5, 0)]
    assert [round(read_json(run / "certificate.json")["mean_return"]) for run in runs] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["correlated_noise", "fitted_draws", "best_of_8"])
def test_the_benchmarks_rivals_each_train_in_their_own_way(variant, tmp_path, monkeypatch):
    monkeypatch.setitem(exploration.TASKS, task := "toy_envs:Reach-v0", (200, None))
    monkeypatch.setitem(exploration.SMALL, "learning_starts", 100)
    monkeypatch.setitem(exploration.VARIANTS["fitted_draws"], "pb_update_freq", 120)
    results = [exploration.train(task, name, 1, str(tmp_path / name)) for name in ("draws", variant)]
    assert results[0]["mean_return"] != results[1]["mean_return"]


@each(PB_SAC)
def test_a_share_above_1_is_refused(script, tmp_path, capsys):
    train(script, tmp_path / "run", code=2, pb_explore=50)
    assert "--pb-explore must be from 0 to 1" in capsys.readouterr().err
