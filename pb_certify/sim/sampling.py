"""The episodes of a certificate, between the trials that show faults."""

import contextlib
import functools
import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.certificate.doubts import Doubt
from pb_certify.policies.candidates import Candidate
from pb_certify.sim.environments import EnvFn
from pb_certify.sim.hangs import watching_for_hangs
from pb_certify.sim.playing import play
from pb_certify.sim.seeds import episode_seed, seed_for
from pb_certify.sim.simulator import Horizon
from pb_certify.sim.trials import ONE_SCENARIO, Transcript, check_independence, drift_since
from pb_certify.sim.workers import start_workers

OUTCOME = np.dtype(
    [("return", float), ("lowest_reward", float), ("cut", bool), ("forbidden", bool)]
    + [("length", int), ("early", bool), ("doubts", object)]
)


def play_trial(env: gym.Env, number: int, candidate: Candidate, seed: int, horizon: Horizon) -> bytes:
    transcript, trial_seed = Transcript(env), episode_seed(env, seed_for(seed, "certify"), "trial", number)
    play(transcript, candidate.acting_in(env), trial_seed, horizon.steps)
    return bytes(transcript.text)


def play_outcomes(env: gym.Env, numbers: range, candidate: Candidate, seed: int, horizon: Horizon) -> np.ndarray:
    """Episode i depends on (seed, i) alone, and is none that a training script plays."""
    act = candidate.acting_in(env)
    played = (play(env, act, episode_seed(env, seed, "certify", i), horizon.steps) for i in numbers)
    rows = [
        (sum(x.rewards), min(x.rewards), horizon.cut(x), x.forbidden > 0, len(x.rewards), x.early, x.doubts)
        for x in played
    ]
    return np.array(rows, OUTCOME)


def gather_episodes(
    candidate: Candidate, env: gym.Env, make_env: EnvFn, horizon: Horizon, seed: int, count: int, processes: int | None
) -> tuple[np.ndarray, list[Doubt]]:
    """An OUTCOME for each episode, and what they and the trials before and after them speak against."""
    course: dict[str, Any] = dict(candidate=candidate, seed=seed, horizon=horizon)
    with contextlib.closing(start_workers(processes, make_env, env)) as workers, watching_for_hangs():
        trial = functools.partial(play_trial, **course)
        doubts, reference = check_independence(workers, make_env, trial, candidate.doubts_in(env))
        outcomes = np.concatenate(workers.play_all(functools.partial(play_outcomes, **course), count))
        doubts += drift_since(workers, trial, reference)
    if outcomes["return"].min() < outcomes["return"].max():
        doubts = [doubt for doubt in doubts if doubt != ONE_SCENARIO]
    if episodes := np.count_nonzero(outcomes["forbidden"]):
        fault = f"the policy took an action that the mask forbids in {episodes:,} episodes"
        doubts.append(Doubt("allow_forbidden_actions", fault, "Make it keep to the mask"))
    doubts += dict.fromkeys(itertools.chain(*outcomes["doubts"]))
    return outcomes, doubts + horizon.doubts(set(outcomes[["length", "early"]].tolist()))
