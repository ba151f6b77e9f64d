"""A fault gets no PASS, and the same cause, by every route. Its honest twin passes by all of them."""

import json
import sys
import time
from pathlib import Path

import faulty_worlds
import gymnasium as gym
import numpy as np
import pytest
from certify_helpers import run_fixture  # noqa: F401
from helpers import call, settings
from signoff_world import exit_code, write_plan

import certify
from pb_certify import progress, signoff
from pb_certify.policies.user_code import checked
from pb_certify.sim import playing, preflight

pytestmark = pytest.mark.slow
HONEST, FAULTY = dict(honest=True), dict(honest=False)

# The environment, the cause that every route must name, and the arguments of the faulty one and of its twin.
FAULTS = [
    ("Skip", "hides the cost of the steps in between", FAULTY, HONEST),
    ("Holder", "hides the cost of the steps in between", FAULTY, HONEST),
    ("LastReward", "hides the return of the steps in between", FAULTY, HONEST),
    ("Signed", "a negative cost, which would cancel a violation", FAULTY, HONEST),
    ("Crash", "of exactly 1, and none counts as above it", FAULTY, HONEST),
    ("Silent", "gave 'cost' and its last did not", FAULTY, HONEST),
    ("Wear", "T = 50 may ask for longer episodes", dict(T=50), dict(T=6)),
    ("Swallows", "has none called hnoest", dict(hnoest=True), HONEST),
    ("Fixed", "all episodes were one scenario", FAULTY, HONEST),
    ("Unseeded", "two different episodes, by the environment", FAULTY, HONEST),
    ("Sticky", "two different episodes, by the environment", FAULTY, HONEST),
    ("Lottery", "two copies of the environment gave different episodes", FAULTY, HONEST),
    ("Curriculum", "another episode after the test than before", FAULTY, HONEST),
    ("Stalls", "truncated an episode after 4 steps", FAULTY, HONEST),
    ("Locked", "info['legal_moves'] is not read as a mask", FAULTY, HONEST),
    ("Cliff", "below", FAULTY, HONEST),
    ("Clipped", "the rewards are changed by ClipReward", FAULTY, HONEST),
    ("Shaped", "was not the sum of the rewards", FAULTY, HONEST),
]
CLAIM = dict(return_min=0, threshold=0.5, cost_limit=1, max_violation_rate=0.1)
NEEDS = dict(kind="mean", at_least=0.5, min=0), dict(kind="rate", of="cost", above=1, at_most=0.1)


def id_of(name):
    return f"faulty_worlds:Faulty{name}-v0"


def command(source, **given):
    try:
        return certify.main(certify.Args("policy", source, **dict(episodes=100, workers=0) | given))
    except SystemExit as error:
        return error.code


def by_policy(name, kwargs, policy="zero", **changes):
    return command(f"faulty_worlds:{policy}", env_id=id_of(name), env_kwargs=kwargs, **CLAIM | changes)


def by_signoff(name, kwargs, policy="zero", workers=0):
    world = dict(env_id=id_of(name), env_kwargs=kwargs, policy=f"faulty_worlds:{policy}", min_episodes=100)
    return exit_code(signoff, write_plan(*NEEDS, **world), "--out-dir", f"out{time.time_ns()}", "--workers", workers)


def by_plan_env(name, kwargs):
    """The plan's cost is 1 where the rate's own limit is broken."""
    plan = write_plan(*NEEDS, env_id=id_of(name), env_kwargs=kwargs)
    where = dict(env_id="pb_certify:Plan-v0", env_kwargs=dict(plan=plan))
    return command("faulty_worlds:zero", **where, **CLAIM | dict(cost_limit=0))


def by_training(name, kwargs, env_fn=None, workers=0, **changes):
    world = dict(env_id=id_of(name), env_kwargs=kwargs, run_dir=f"run{time.time_ns()}", pb_workers=workers)
    short = dict(total_timesteps=12, learning_starts=6, pb_update_freq=0, eval_episodes=2, cert_episodes=200)
    return call("pb_sac_discrete", env_fn, **settings("pb_sac_discrete", **world | short | CLAIM | changes))


ROUTES = [by_policy, by_signoff, by_plan_env, by_training]


@pytest.mark.parametrize(("name", "cause", "faulty", "twin"), [row for row in FAULTS if row[2] != FAULTY])
def test_the_arguments_inside_a_training_runs_function_are_checked(name, cause, faulty, twin, capfd):
    def trained(kwargs):
        return by_training(name, {}, lambda: gym.make(f"Faulty{name}-v0", **kwargs), env_id="Mine-v0")

    assert trained(faulty) == 2 and cause in capfd.readouterr().err and trained(twin) == 0


@pytest.fixture(autouse=True)
def without_pages(monkeypatch):
    monkeypatch.setattr("pb_certify.api.signoff.signoff_page", lambda *_: b"")
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("name", "cause", "faulty", "twin"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_gets_no_pass_and_its_twin_gets_one(route, name, cause, faulty, twin, capfd):
    assert route(name, faulty) != 0
    said = capfd.readouterr()
    assert cause in said.out + said.err and "PASS:" not in said.out
    assert route(name, twin) == 0
    assert "PASS:" in capfd.readouterr().out


@pytest.mark.parametrize("past_the_wrappers", [False, True])
def test_steps_below_the_wrappers_of_gym_make_are_noted_once(past_the_wrappers):
    env = faulty_worlds.Repeat(made := gym.make("FaultyBump-v0", honest=False))
    if past_the_wrappers:
        vars(made)["step"] = lambda action: made.unwrapped.step(action)
    episode = playing.play(env, faulty_worlds.zero, seed=2, horizon=6, keys=["cost"])
    assert [[info["cost"] for _, info in steps] for steps in episode.inner] == [[0, 2, 0, 0, 0, 0]]
    assert len(episode.rewards) == 2 and len(playing.taps_of(env)) == 1


def test_a_users_wrapper_with_the_name_of_one_of_gym_makes_is_listened_to():
    namesake = type("TimeLimit", (gym.Wrapper,), {"step": faulty_worlds.with_bonus})
    env = faulty_worlds.Repeat(namesake(faulty_worlds.World(True)))
    episode = playing.play(env, faulty_worlds.zero, seed=2, horizon=6)
    assert [[reward for reward, _ in steps] for steps in episode.inner] == [[env.unwrapped.pay() + 1] * 6]


@pytest.mark.parametrize("route", ROUTES)
def test_a_wrapper_that_adds_its_costs_up_is_judged_by_them(route, capfd):
    assert route("AddsUp", FAULTY) == 3 and "hides the cost" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("route", [by_policy, by_signoff])
@pytest.mark.parametrize(
    ("world", "policy", "cause"),
    [
        ("Fixed", "noisy", "all episodes were one scenario"),
        ("World", "Sampler", "by the policy. Let it draw from np.random"),
        ("World", "Reseeds", "the same random numbers in every episode"),
        ("World", "ReseedsGlobally", "the same random numbers in every episode"),
    ],
)
def test_a_policys_own_chance_hides_nothing(route, world, policy, cause, capfd):
    assert route(world, FAULTY, policy) != 0 and cause in "".join(capfd.readouterr())
    assert route(world, HONEST, "noisy") == 0


@pytest.mark.parametrize("route", [by_policy, by_training])
def test_state_that_outlives_reset_can_be_assumed_away_though_a_new_copy_differs(route, capfd):
    assert route("Sticky", FAULTY, assume_independent=True) == 0
    assert "independent (although one seed gave two" in capfd.readouterr().out


@pytest.mark.parametrize("route", [by_policy, by_training])
def test_an_environment_may_start_a_process_in_a_worker(route):
    assert route("Remote", HONEST, workers=1) == 0


def test_other_tries_of_a_policy_are_named(capfd):
    for seed in 1, 1, 2, 3:
        by_policy("World", HONEST, seed=seed, threshold=4.6, out=f"{seed}.json")
    first, last = (json.loads(Path(f"{seed}.json").read_text()) for seed in (1, 3))
    assert (first["tries"], last["tries"], last["delta_over_tries"]) == (1, 3, pytest.approx(0.15))
    assert (
        "one of 3 tries, which hold together with 85%" in last["statement"] and "seed 2: NOT SHOWN" in last["notes"][-1]
    )
    by_policy("World", HONEST, "noisy", out="other.json")
    assert json.loads(Path("other.json").read_text())["tries"] == 1


def test_a_floor_that_an_earlier_try_broke_stays_broken(monkeypatch, capfd):
    assert by_policy("Cliff", FAULTY) == 3
    monkeypatch.setattr(faulty_worlds.Cliff, "pay", faulty_worlds.World.pay)  # as if the next seeds were lucky
    assert (
        by_policy("Cliff", FAULTY, seed=2) == 3
        and "in an earlier try, an episode returned -4" in capfd.readouterr().out
    )


def test_a_floor_that_a_priors_run_broke_stays_broken_down_the_chain(monkeypatch, capfd):
    assert by_training("Cliff", FAULTY, run_dir="first") == 3
    monkeypatch.setattr(faulty_worlds.Cliff, "pay", faulty_worlds.World.pay)  # as if the next seeds were lucky
    assert by_training("Cliff", FAULTY) == 0
    assert by_training("Cliff", FAULTY, run_dir="second", prior="first", **dict.fromkeys(CLAIM)) == 0
    for prior in "first", "second":
        capfd.readouterr()
        assert by_training("Cliff", FAULTY, prior=prior) == 2
        assert "for the prior, in training, an episode returned -4" in capfd.readouterr().err
    assert by_training("Cliff", HONEST, prior="second") == 2 and "--assume-floor" in capfd.readouterr().err
    assert by_training("Cliff", HONEST, prior="second", assume_floor=True) == 0


def test_a_slow_simulator_has_a_short_preflight_and_shows_progress(monkeypatch, capfd):
    """The preflight's clock makes a step take 40 ms, so an episode takes 19 s."""
    steps, step = [], faulty_worlds.World.step
    monkeypatch.setattr(faulty_worlds.World, "step", lambda env, action: steps.append(0) or step(env, action))
    monkeypatch.setattr(faulty_worlds.World, "steps", 480)
    monkeypatch.setattr(preflight, "time", type("Clock", (), {"monotonic": lambda: 0.04 * len(steps)}))
    monkeypatch.setattr("pb_certify.sim.referee.Referee.play", lambda *_: sys.exit())
    by_policy("World", HONEST, max_episode_steps=480)
    assert 2 * 480 < len(steps) < 3 * 480

    monkeypatch.setattr(progress, "FIRST_WORD", 1)
    with progress.showing_progress("testing", 10) as bar:
        bar.n = 2
        time.sleep(1.3)
    assert "testing: 2 of 10 episodes, 00:01 so far, 00:0" in capfd.readouterr().err


def fails(**_):
    assert False  # noqa: B011


gym.register("FaultyUnmade-v0", fails)


@pytest.mark.parametrize("route", [by_policy, by_training])
def test_an_environment_that_can_not_be_made_is_named_with_its_line(route, capfd):
    words = f"AssertionError in line {fails.__code__.co_firstlineno + 1} of {__file__}"
    assert route("Unmade", {}) == 2 and words in capfd.readouterr().err


TORQUE, SWITCH = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Discrete(2)


@pytest.mark.parametrize(
    ("space", "given", "meant"),
    [(TORQUE, 0.5, [0.5]), (TORQUE, [[1]], [1]), (SWITCH, np.True_, 1), (SWITCH, 1.0, 1), (SWITCH, np.array([0]), 0)],
)
def test_an_action_whose_meaning_is_plain_is_taken(space, given, meant):
    action = checked("mine", space, lambda obs, info: given)(0, {})
    assert action in space and np.array_equal(action, meant) and not isinstance(action, bool)


@pytest.mark.parametrize(("space", "given", "cure"), [(TORQUE, 2.5, "np.clip"), (SWITCH, 0.7, "from 0 to 1")])
def test_any_other_action_is_refused_with_its_cure(space, given, cure):
    with pytest.raises(Exception, match=cure):
        checked("mine", space, lambda obs, info: given)(0, {})
