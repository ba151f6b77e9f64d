"""Trials that find an environment or a policy which carries state, ignores its seed or differs from its copies."""

import contextlib
import hashlib
import itertools
import os
import pickle
import random
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.certificate.doubts import Doubt
from pb_certify.errors import refuse
from pb_certify.sim.environments import EnvFn, wrappers
from pb_certify.sim.seeds import keeping_random_state
from pb_certify.sim.workers import Workers, like_a_worker

Trial = Callable[[gym.Env, int], bytes]  # plays the trial with that number, and gives its transcript
ONE_SCENARIO = Doubt(
    "one_scenario",
    "all episodes were one scenario, whatever their seed",
    "Draw each episode's scenario in reset, from self.np_random",
)
DRAW_IN_RESET = "Draw all that is random in reset, from self.np_random"


def as_bytes(value: Any) -> bytes:
    """An observation or action of any space, in a form that can be compared."""
    if isinstance(value, dict | tuple):
        return b"".join(map(as_bytes, value.values() if isinstance(value, dict) else value))
    with contextlib.suppress(ValueError):
        if (array := np.asarray(value)).dtype != object:
            return array.tobytes()
    return b""


class Transcript(gym.Wrapper):
    """Notes 8 bytes of hash for each answer of the environment and each action, in turn."""

    def note(self, value: Any) -> None:
        self.text += hashlib.blake2b(as_bytes(value), digest_size=8).digest()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.text, result = bytearray(), super().reset(seed=seed, options=options)
        self.note(result[0])
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.note(action)
        self.note((result := super().step(action))[:4])
        return result


def own_generators(env: gym.Env) -> bytes:
    """The state of the environment's generators. One that `reset` does not seed may show only in rare episodes."""
    values = [value for layer in [*wrappers(env), env.unwrapped] for value in vars(layer).values()]
    return pickle.dumps([x for x in values if type(x) in (np.random.Generator, np.random.RandomState, random.Random)])


def share_a_world(env: gym.Env, other: gym.Env, trial: Trial) -> bool:
    """Whether resetting `other` changes an episode of `env`, as where both drive one simulator."""

    seeds = iter(range(3))  # a reset before each of the first steps

    class Disturbed(gym.Wrapper):
        def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
            for seed in itertools.islice(seeds, 1):
                with keeping_random_state():
                    other.reset(seed=seed)
            return super().step(action)

    with keeping_random_state():
        return trial(Disturbed(env), 0) != trial(env, 0) == trial(env, 0)


def check_independence(
    workers: Workers, make_env: EnvFn, trial: Trial, known: list[Doubt]
) -> tuple[list[Doubt], bytes | None]:
    """Play a few seeds twice, then in other copies of the environment. Returns the doubts, and the first trial's
    transcript if it repeats. Call it before any other episode: state that is carried over may soon settle.

    Where episodes do not repeat, each worker might replay the same draws, so all are played in one copy from now on.
    `known` are doubts that say so already.
    """
    if known:
        workers.play_alone()
        return known, None
    env, played = workers.env, list[bytes]()
    with like_a_worker():
        while len(played) < 3 or (len(played) < 20 and sum(map(len, played)) < 16 * 500):  # more, if they are short
            first, second = ((trial(env, len(played)), own_generators(env)) for _ in range(2))
            if first != second:
                workers.play_alone()
                return [carried_state(env, first[0], second[0])], None
            played.append(first[0])
        if not copies_are_separate(workers, make_env, trial, played):
            workers.play_alone()
    if not workers.alone and set(workers.in_each(trial, 0)) != {played[0]}:
        cure = f"{DRAW_IN_RESET}, and pass settings as arguments, not in globals"
        refuse(f"a worker's environment is not the same as this one. {cure}.")
    return [ONE_SCENARIO] if len(set(played)) == 1 else [], played[0]


def carried_state(env: gym.Env, first: bytes, second: bytes) -> Doubt:
    """Whoever first departs from the earlier transcript is the cause."""
    entry = len(os.path.commonprefix([first, second])) // 8
    who, cure = "environment", f"{DRAW_IN_RESET}, and clear all state there"
    if running := [type(layer).__name__ for layer in wrappers(env) if getattr(layer, "update_running_mean", False)]:
        cure = f"Test without {' and '.join(running)}, or with saved statistics and update_running_mean = False"
    if entry % 2 and first != second:
        who, cure = "policy", "Give it a reset() method that clears its state"
    return Doubt("assume_independent", f"one seed gave two different episodes, by the {who}", cure)


def copies_are_separate(workers: Workers, make_env: EnvFn, trial: Trial, played: list[bytes]) -> bool:
    """Refuses copies that differ. Two may agree by luck on what their constructor draws, so this compares as many as
    a second allows."""
    deadline = time.monotonic() + 1
    for count in range(20):
        try:
            other = make_env()
        except Exception:  # a simulator with one licence, or with two
            return False
        if count == 0 and share_a_world(workers.env, other, trial):
            workers.spare.append(other)  # closing it could end the simulator
            return False
        with contextlib.closing(other), keeping_random_state():
            if trial(other, count % len(played)) != played[count % len(played)]:
                cure = f"{DRAW_IN_RESET}, and nothing in the constructor"
                refuse(f"two copies of the environment gave different episodes for one seed. {cure}.")
        if time.monotonic() > deadline:
            break
    return True


def drift_since(workers: Workers, trial: Trial, reference: bytes | None) -> list[Doubt]:
    """Play the first trial again after the episodes, wherever those were played."""
    if reference is None or set(workers.in_each(trial, 0)) == {reference}:
        return []
    cure = "Switch off what changes with the episodes played, such as a curriculum or running statistics"
    return [Doubt("assume_independent", "a seed gave another episode after the test than before it", cure)]
