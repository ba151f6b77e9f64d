"""The presets, and the ingredients of the fast one."""

import dataclasses
import importlib
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import PB_SAC, ROOT, call, column, each, load, read_json, settings, train, weights

import pb_sac_continuous as pb
import sac_baseline as sac

BOX = ["pb_sac_continuous", "sac_baseline"]
STORED = ROOT / "tests" / "fixtures" / "format1"
CPU = torch.device("cpu")


def settled(script, env_id, **given):
    module = importlib.import_module(script)
    with module.env_factory(env_id, {})() as env:
        return module.settled(module.Args(env_id=env_id, **given), env, False)


@each(BOX)
def test_auto_is_fast_only_where_that_was_measured(script):
    for env_id in "Humanoid-v5", "Walker2d-v5", "HalfCheetah-v5":
        args = settled(script, env_id)
        assert (args.preset, args.final_policy, args.layer_norm) == ("fast", "best", True)
    args = settled(script, "Reacher-v5")
    assert (args.preset, args.final_policy, args.update_frequency, args.eval_frequency) == ("auto", "last", 1, 0)


@each(BOX)
def test_a_given_value_wins_even_where_it_equals_the_usual_one(script, monkeypatch):
    given = dict(tau=0.005, update_frequency=1, hidden_size=256, n_step=1, layer_norm=False, final_policy="last")
    args = settled(script, "Walker2d-v5", **given)
    assert args.preset == "fast" and vars(args).items() >= given.items() and args.eval_frequency == 0
    assert settled(script, "Walker2d-v5", eval_frequency=0).final_policy == "last"

    module, seen = importlib.import_module(script), []
    monkeypatch.setattr(module, "main", lambda args: seen.append(module.set_up(args, None)[0]))
    monkeypatch.setattr("sys.argv", ["script", "--env-id", "Walker2d-v5", "--hidden-size", "256"])
    with pytest.raises(SystemExit):
        module.cli()
    assert seen[0].hidden_size == 256 and seen[0].n_step > 1


def test_the_released_defaults_are_still_numbers_before_they_are_settled():
    args = pb.Args()
    assert (args.tau, args.update_frequency, args.pb_trajectories // 10) == (0.005, 1, 1_000)
    assert pb.make_agent(args, gym.make("Pendulum-v1"), CPU).log_alpha.exp().item() == pytest.approx(0.2)


@each([*PB_SAC, "sac_baseline"])
def test_cleanrl_gives_the_settings_that_the_release_chose(script):
    """The stored runs were given a few small sizes, and had all else from the release's defaults."""
    config, module = read_json(STORED / script / "config.json"), importlib.import_module(script)
    args = vars(settled(script, config["env_id"], preset="cleanrl"))
    free = {*settings(script), "preset", "run_dir", "env_kwargs", "pb_workers", "onednn"}
    released = {name: value for name, value in (module.RELEASED | config).items() if name in args.keys() - free}
    assert len(released) > 25 and args.items() >= released.items()


@each(BOX)
def test_cleanrl_and_paper_have_no_ingredient_of_fast(script):
    for preset in "cleanrl", "paper":
        args = settled(script, "Humanoid-v5", preset=preset)
        assert (args.hidden_size, args.update_frequency, args.n_step, args.policy_updates) == (256, 1, 1, None)
        assert not (args.norm_obs or args.norm_rewards or args.layer_norm or args.eval_frequency)


@pytest.mark.slow
def test_a_stored_run_stays_as_it_began_where_auto_now_means_fast(tmp_path, monkeypatch):
    kept = dict(env_id="Walker2d-v5", total_timesteps=110, max_episode_steps=10)
    with monkeypatch.context() as before:
        before.delitem(sac.DEFAULTS, "fast Walker2dEnv")
        folder = train("sac_baseline", tmp_path / "run", **kept)
    began = read_json(shutil.copy(folder / "config.json", tmp_path / "began.json"))
    assert call("sac_baseline", resume=str(folder), total_timesteps=120) == 0
    now = read_json(folder / "config.json")
    assert {name for name in now if now[name] != began[name]} == {"total_timesteps", "resume"}


def filled(episodes, size=100):
    """Observation t is t, and the step that leads to it pays t. An episode is its length, and whether it terminates."""
    env = gym.make("toy_envs:Constant-v0")
    buffer, t, mask = sac.ReplayBuffer(size, env, CPU), 0, np.zeros(0, bool)
    for length, terminates in episodes:
        buffer.add(t, mask, first=True)
        for step in range(1, length + 1):
            buffer.add(t + step, mask, -(t + step), t + step, terminates and step == length)
        t += length + 1
    return buffer


@pytest.mark.parametrize("size", [100, 9])
def test_sums_stop_at_an_episodes_end_and_at_the_newest_row(size):
    batch = filled([(4, True), (2, False), (3, False)], size).sample_sums(500, np.random.default_rng(0), 3, 0.5)
    columns = batch.obs[:, 0], batch.action[:, 0], batch.reward, batch.next_obs[:, 0], batch.terminated, batch.discount
    by_hand = {
        (0, -1, 1 + 2 / 2 + 3 / 4, 3, False, 1 / 8),
        (1, -2, 2 + 3 / 2 + 4 / 4, 4, True, 1 / 8),
        (2, -3, 3 + 4 / 2, 4, True, 1 / 4),
        (3, -4, 4, 4, True, 1 / 2),
        (5, -6, 6 + 7 / 2, 7, False, 1 / 4),
        (6, -7, 7, 7, False, 1 / 2),
        (8, -9, 9 + 10 / 2 + 11 / 4, 11, False, 1 / 8),
        (9, -10, 10 + 11 / 2, 11, False, 1 / 4),
        (10, -11, 11, 11, False, 1 / 2),
    }
    assert set(zip(*(x.tolist() for x in columns), strict=True)) == {row for row in by_hand if row[0] >= 12 - size}


def test_the_target_discounts_by_the_steps_that_were_summed():
    args = dataclasses.replace(settled("sac_baseline", "toy_envs:Constant-v0"), backup_entropy=False)
    agent = sac.make_agent(args, gym.make("toy_envs:Constant-v0"), CPU)
    agent.critics, agent.targets = (lambda obs, action, q=q: torch.full((1, len(obs)), q) for q in (0.0, 8.0))
    batch = filled([(2, False)]).sample_sums(50, np.random.default_rng(0), 3, 0.5)
    targets = torch.where(batch.obs[:, 0] == 0, 1 + 2 / 2 + 8 / 4, 2 + 8 / 2)
    assert agent.critic_loss(batch).item() == pytest.approx(targets.square().mean().item())


def test_the_unit_of_rewards_is_the_deviation_of_the_running_return():
    spread = sac.ReturnSpread()
    assert spread.update(0, 0.5, False) == 1
    units = [spread.update(reward, 0.5, more) for reward, more in [(4, True), (-8, False), (2, True), (1, True)]]
    assert units[-1] == pytest.approx(np.std([0, 4, 4 / 2 - 8, 2, 2 / 2 + 1]))
    assert sac.ReturnSpread().update(1e6, 0.5, False) == 1e5


@pytest.mark.slow
def test_normalised_rewards_make_learning_blind_to_their_scale_and_logs_stay_raw(tmp_path):
    def scaled(factor):
        return lambda: gym.wrappers.TransformReward(gym.make("toy_envs:Reach-v0"), lambda reward: factor * reward)

    plain, large = (train("sac_baseline", tmp_path / str(x), scaled(x), preset="fast") for x in (1, 64))
    assert torch.allclose(weights(plain), weights(large), atol=1e-4)
    returns = [np.array(column(folder, "charts/episodic_return")) for folder in (plain, large)]
    np.testing.assert_allclose(64 * returns[0], returns[1], rtol=1e-3)


def test_training_acts_with_the_current_weights_and_statistics_and_a_frozen_copy_with_its_own():
    args = settled("sac_baseline", "Pendulum-v1", preset="fast", norm_obs=True)
    policy, obs = sac.make_agent(args, gym.make("Pendulum-v1"), CPU).policy, np.float32([1, -2, 300])
    before, copy = policy.quick_outputs(obs), sac.frozen(policy)
    policy.net[0].update(torch.randn(50, 3) + 2)
    sac.descend(policy.net(torch.ones(3)).sum(), sac.Adam(policy.net.parameters(), 0.1))
    np.testing.assert_allclose(policy.quick_outputs(obs), policy.outputs(obs), rtol=1e-4)
    assert not np.allclose(policy.quick_outputs(obs), before) and np.array_equal(copy.quick_outputs(obs), before)


@pytest.mark.slow
def test_onednn_multiplies_in_updates_alone_and_a_seed_repeats(tmp_path, monkeypatch):
    seen, matmul = set(), torch.backends.mkldnn.matmul

    def noting(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.add((name, matmul.fp32_precision)) or method(*args))

    noting(pb.SAC, "critic_loss")
    noting(pb.ContinuousPolicy, "outputs")
    small = dict(onednn=True, total_timesteps=140, cert_episodes=1)
    first, second = (train("pb_sac_continuous", tmp_path / name, **small) for name in "ab")
    assert seen == {("critic_loss", "bf16"), ("outputs", "none")} and torch.equal(weights(first), weights(second))
    assert {weight.dtype for weight in load(first / "policy.pt")["weights"].values()} == {torch.float32}


@pytest.mark.slow
@each(PB_SAC)
def test_a_fast_run_learns_and_still_logs_every_cycle(script, tmp_path):
    quick = dict(total_timesteps=600, gamma=0.5, policy_lr=0.01, q_lr=0.01, n_step=2, pb_update_freq=300)
    folder = train(script, tmp_path, preset="fast", env_kwargs={"end_chance": 0}, **quick)
    for metric in "pac_bayes/posterior_std", "pac_bayes/mixing_time", "pac_bayes/paper_bound", "certificate/delta":
        assert len(column(folder, metric)) == 2
    assert read_json(folder / "certificate.json")["mean_return"] > 17  # of 20; random actions earn 12 or less


@pytest.mark.parametrize(
    ("given", "cause"),
    [(dict(n_step=0), "--n-step must be"), (dict(env_id="CartPole-v1", layer_norm=True), "is for Box actions")],
)
def test_an_ingredient_that_does_not_fit_is_refused(given, cause, tmp_path, capsys):
    train("sac_baseline", tmp_path / "run", code=2, **given)
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()
