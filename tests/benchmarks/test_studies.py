"""The studies of costs and priors, at their smallest."""

import gymnasium as gym
import imageio.v3 as imageio
import pytest
from helpers import read_json, train

from benchmark.learning import chains, speed_limits
from benchmark.validity import false_passes


@pytest.mark.parametrize("body", speed_limits.LIMITS)
def test_only_a_step_above_the_speed_limit_costs(body):
    env = gym.make(f"Slow{body}-v0")
    for change, cost in (1, 1), (-0.6, 0):
        env.reset(seed=0)
        env.unwrapped.data.qvel[0] = speed_limits.LIMITS[body] + change
        assert env.step(0 * env.action_space.low)[4]["cost"] == cost


@pytest.mark.slow
def test_tests_under_a_limit_are_plotted(tmp_path, monkeypatch):
    train("sac_baseline", tmp_path / "run", env_id="cost_envs:Throttle-v0", cost_limit=0, total_timesteps=20)
    monkeypatch.setattr("sys.argv", ["speed_limits.py", "."])
    speed_limits.main()
    assert imageio.imread("figures/safety.png").std() > 10


@pytest.mark.slow
def test_each_task_of_a_chain_starts_from_the_one_before(tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "THRESHOLDS", {6: -1, 9: -1, 12: -1})
    tiny = dict(total_timesteps=10, max_episode_steps=5, cert_episodes=1, eval_episodes=1)
    monkeypatch.setattr(chains, "SMALL", chains.SMALL | tiny)
    assert chains.chain("weights", 1, tmp_path) == {9: float("inf"), 12: float("inf")}
    earlier = read_json(tmp_path / "weights-g9-1" / "certificate.json")["policy_sha256"]
    assert read_json(tmp_path / "weights-g12-1" / "config.json")["prior_sha256"] == earlier


@pytest.mark.slow
def test_the_study_of_false_passes_can_tell_a_pass_from_none():
    wanted = dict(max_violation_rate=0.2, total_timesteps=1)
    assert false_passes.passes(wanted | dict(env_kwargs=dict(win=0.9, harm=0.05)), seed=1)
    assert not false_passes.passes(wanted | dict(env_kwargs=dict(win=0.9, harm=0.3)), seed=1)
