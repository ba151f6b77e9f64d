"""PB-SAC gives no PASS over a doubt: about the floor, about independence, or about the masks."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import PB_SAC, call, each, read_json, rows, settings, train

import certify
from pb_sac_discrete import seed_for

VERDICT = dict(return_min=0, threshold=0.5)


class World(gym.Env):
    """Three steps, whatever the action. The last pays `outcome()`."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, script):
        self.action_space = spaces.Box(-1, 1, (1,)) if script == "pb_sac_continuous" else spaces.Discrete(2)

    def draw(self):
        return self.np_random.random()

    def outcome(self):
        return 1.0

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.chance, self.steps = self.draw(), 0
        return np.float32([self.chance]), self.info()

    def step(self, action):
        self.steps += 1
        return np.float32([self.chance]), self.outcome() * (self.steps == 3), self.steps == 3, False, self.info()


def paying(special, usual=1.0):
    """A world that pays `special[seed]` in the episodes with those seeds."""
    return type("Paying", (World,), {"outcome": lambda env: special.get(env.np_random_seed, usual)})


def made(world, script):
    return lambda: gym.wrappers.TimeLimit(world(script), 3)


def run(script, world, code, **changes):
    """The final certificate, or None if no run folder was made."""
    folder = train(
        script, Path("run"), made(world, script), code, **dict(total_timesteps=30, pb_update_freq=0) | changes
    )
    return read_json(folder / "certificate.json") if folder.exists() else None


def assert_withheld(certificate, cause):
    assert certificate["lower_bound"] is None and certificate["verdict"] != "PASS"
    assert cause in certificate["withheld"] and certificate["withheld"] in certificate["statement"]


@pytest.mark.slow
@each(PB_SAC)
@pytest.mark.parametrize(("usual", "clip"), [(1.0, 0), (-3.0, -6)])
def test_with_no_floor_returns_are_clipped_at_0_or_at_twice_the_pilots_lowest(script, usual, clip):
    final = run(script, paying({}, usual), 0, pb_update_freq=15, gamma=1.0)
    for certificate in final, *rows(Path("run"), "certificates.jsonl"):
        assert (certificate["floor"], certificate["floor_source"], certificate["verdict"]) == (clip, "clipped", None)
        assert clip < certificate["lower_bound"] < usual and f"max(return, {clip})" in certificate["statement"]


@each(PB_SAC)
def test_a_counted_episode_below_a_clip_that_nobody_asked_for_withholds_the_bound(script):
    final = run(script, paying({seed_for(1, "final", 1, 50): -5.0}), 3)
    assert final["floor"] == 0
    assert_withheld(final, "returned -5")


def test_a_cycle_below_its_clip_names_only_the_flag_that_helps():
    world = paying({seed_for(1, "cycle", 1, 30): -5.0})
    run(PB_SAC[0], world, 0, pb_update_freq=15, gamma=1.0, clip_below=0)
    cycle = rows(Path("run"), "certificates.jsonl")[0]
    assert_withheld(cycle, "returned -5")
    assert [word for word in cycle["withheld"].split() if word.startswith("--")] == ["--reward-min"]


@pytest.mark.slow
@each(PB_SAC)
@pytest.mark.parametrize("floor", [dict(return_min=0), dict(reward_min=0), dict(reward_min=-10, return_min=0)], ids=str)
@pytest.mark.parametrize(
    "episode", [("final", 1, 3), ("final", 1, 50), ("train", 2), ("cycle", 1, 30), ("eval", 15, 0)]
)
def test_a_run_that_is_made_longer_remembers_any_episode_that_broke_the_floor(script, floor, episode):
    cliff = paying({seed_for(1, *episode): -1_000.0})
    often = dict(pb_update_freq=15 * (episode[0] == "cycle"), eval_frequency=15)
    assert_withheld(run(script, cliff, 3, threshold=0.5, **floor, **often), "-1000")
    assert call(script, made(cliff, script), resume="run", total_timesteps=36) == 3
    later = read_json(Path("run/certificate.json"))
    assert (later["attempt"], later["mean_return"]) == (2, 1)
    assert_withheld(later, "-1000")


@pytest.mark.slow
@each(PB_SAC)
def test_no_later_attempt_passes_once_one_has_seen_a_cliff(script):
    stopping = dict(stop_when_certified=True, eval_frequency=6, **VERDICT)
    assert_withheld(run(script, paying({seed_for(1, "final", 1, 50): -1_000.0}), 3, **stopping), "-1000")
    assert {read_json(path)["verdict"] for path in Path("run").glob("certificate*.json")} == {"NOT SHOWN"}


@each(PB_SAC)
def test_a_broken_reward_min_withholds_though_return_min_is_the_floor(script):
    class Dips(World):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, (-5.0, 6.0, 0.0)[self.steps - 1], *rest

    assert_withheld(run(script, Dips, 3, reward_min=-1, **VERDICT), "a step paid -5")


class Unseeded(World):
    stream = np.random.default_rng(0)

    def draw(self):
        return self.stream.random()


class OneScenario(World):
    def draw(self):
        return 0.5


@each(PB_SAC)
@pytest.mark.parametrize(("world", "flag"), [(Unseeded, "assume_independent"), (OneScenario, "one_scenario")])
def test_a_doubt_at_the_start_refuses_a_verdict_until_its_own_flag_is_given(script, world, flag, capsys):
    (other,) = {"assume_independent", "one_scenario"} - {flag}
    assert run(script, world, 2, **VERDICT, **{other: True}) is None
    assert "--" + flag.replace("_", "-") in capsys.readouterr().err
    final = run(script, world, 0, **VERDICT, **{flag: True})
    said = "one seed gave two different episodes" if world is Unseeded else "one scenario"
    assert final["verdict"] == "PASS" and said in final["statement"] and said in final["assumptions"][-1]


@each(PB_SAC)
def test_without_a_threshold_such_a_run_trains_and_saves_and_gives_no_bound(script):
    final = run(script, Unseeded, 3, return_min=0, pb_update_freq=15)
    for certificate in final, *rows(Path("run"), "certificates.jsonl"):
        assert_withheld(certificate, "--assume-independent")
        assert certificate["quantile"]["lower_bound"] is None
    assert Path("run/policy.pt").exists()


def curriculum():
    class Curriculum(World):
        """All copies pay more once training's third episode has begun."""

        easy = False

        def outcome(self):
            Curriculum.easy |= self.np_random_seed == seed_for(1, "train", 2)
            return float(self.easy)

    return Curriculum


@each(PB_SAC)
@pytest.mark.parametrize("assumed", [False, True])
def test_a_seed_that_gives_another_episode_at_the_end_withholds_the_bound(script, assumed):
    final = run(script, curriculum(), 0 if assumed else 3, assume_independent=assumed, **VERDICT)
    assert "another episode" in final["statement"] and (final["verdict"] == "PASS") == assumed
    assert (final["lower_bound"] is None) != assumed


class Forbids(World):
    def info(self):
        return {"action_mask": np.int8([self.chance < 0.5, self.chance >= 0.5])}


class ForbidsInOtherWords(World):
    def info(self):
        return {"legal_moves": [0]}


@pytest.mark.parametrize(
    ("world", "preset", "flag"),
    [(Forbids, "paper", "--no-action-mask"), (ForbidsInOtherWords, "auto", "--allow-forbidden-actions")],
)
def test_a_policy_may_play_forbidden_actions_only_if_the_user_says_so(world, preset, flag, capsys):
    assert run("pb_sac_discrete", world, 2, preset=preset, **VERDICT) is None
    assert flag in capsys.readouterr().err
    final = run("pb_sac_discrete", world, 0, preset=preset, action_mask=False, **VERDICT)
    assert final["verdict"] == "PASS" and "a forbidden action does what the simulator makes" in final["statement"]


@each(PB_SAC)
def test_a_flag_may_take_a_doubt_on_when_the_run_goes_on(script):
    assert_withheld(run(script, Unseeded, 3, return_min=0), "--assume-independent")
    assert call(script, made(Unseeded, script), resume="run", total_timesteps=36, assume_independent=True) == 0
    assert "episodes are independent" in read_json(Path("run/certificate.json"))["statement"]


@each(PB_SAC)
def test_an_episode_that_comes_out_otherwise_when_it_is_played_again_withholds_the_bound(script):
    played = set()

    class Remembers(World):
        def outcome(self):
            again = self.np_random_seed in played
            played.update({self.np_random_seed} & {seed_for(1, "final", 1, 0)} if self.steps == 3 else ())
            return 1.0 + again

    assert_withheld(run(script, Remembers, 3, **VERDICT), "another episode")


RETURNS = {
    "spread": (37 * np.arange(220) % 101) / 100,
    "two values": 1.0 * (np.arange(220) % 4 > 0),
    "negative": -3.0 - np.arange(220) % 3,
    "a cliff": np.where(np.arange(220) == 99, -50.0, 1.0),
}


@pytest.mark.slow
@pytest.mark.parametrize(("script", "returns"), [*zip(PB_SAC * 2, RETURNS, strict=True)])
@pytest.mark.parametrize(
    "terms",
    [{}, dict(return_min=0, threshold=0.45), dict(reward_min=-5, threshold=-6), dict(clip_below=0.1, threshold=0.6)],
    ids=str,
)
def test_the_scripts_and_the_package_give_the_same_episodes_the_same_bound_and_verdict(script, returns, terms):
    keys = ("final", 1), ("certify",)
    world = paying({seed_for(1, *key, i): value for key in keys for i, value in enumerate(RETURNS[returns])})
    gym.registry.pop("Same-v0", None)
    gym.register("Same-v0", lambda: world(script), max_episode_steps=3)
    small = dict(env_id="Same-v0", run_dir="run", total_timesteps=3, cert_episodes=200, eval_frequency=0)
    code, ours = call(script, **settings(script, **small, **terms)), read_json(Path("run/certificate.json"))
    Path("run/certificate.json").unlink()  # or a floor that it found false would be refused before any episode
    assert certify.main(certify.Args("policy", "run", episodes=200, workers=0, seed=1, out="it.json", **terms)) == code
    theirs = read_json(Path("it.json"))
    for name in "lower_bound", "verdict", "floor", "floor_source", "mean_return", "quantile":
        assert ours[name] == pytest.approx(theirs[name]), name


@each(PB_SAC)
def test_a_confidence_given_as_delta_is_refused(script, capsys):
    assert run(script, World, 2, delta=0.95, **VERDICT) is None and "give --delta 0.05" in capsys.readouterr().err


@pytest.mark.slow
@each(PB_SAC)
def test_nan_in_the_last_observation_of_one_counted_episode_withholds_the_bound(script):
    class Diverges(World):
        def step(self, action):
            obs, reward, ended, *rest = super().step(action)
            return (
                obs * (np.nan if ended and self.np_random_seed == seed_for(1, "final", 1, 50) else 1),
                reward,
                ended,
                *rest,
            )

    assert_withheld(run(script, Diverges, 3, **VERDICT), "an observation had NaN")
