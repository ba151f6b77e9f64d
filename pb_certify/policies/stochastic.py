"""Policies that improve_offline.py learns over numbered or named states."""

import random
from typing import Any

import numpy as np

from pb_certify.policies import Label


class StochasticPolicy:
    """What improve_offline.py saves: a row of action probabilities for each state, and a last row for any other."""

    def __init__(self, states: list[Label], actions: list[Label], probabilities: np.ndarray) -> None:
        self.rows = {state: row for row, state in enumerate(states)}
        self.states, self.actions, self.probabilities = states, actions, probabilities

    def chances(self, state: Any) -> np.ndarray:
        named = isinstance(self.states[0], str)
        if named and state not in self.rows:
            raise KeyError(f"the policy does not know the state {state!r}")
        return self.probabilities[self.rows.get(state if named else int(state), -1)]

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        """An action drawn with Python's `random`."""
        return random.choices(self.actions, self.chances(obs).tolist())[0]


class DeferringPolicy(StochasticPolicy):
    """Leaves to the logging policy the choices that its log never shows.

    `info["logging_action"]` is the logging policy's own choice. It stands if the table does not list it for this
    state; otherwise the table draws. That is the certified policy. `chances` gives the table alone."""

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        if "logging_action" not in info:
            raise ValueError(
                'this policy needs info["logging_action"], the logging policy\'s own choice: its certificate does not '
                "cover its table alone. improve_offline.py --standalone certifies a table that needs no help"
            )
        own = info["logging_action"]
        listed = obs in self.rows and own in self.actions and self.chances(obs)[self.actions.index(own)] > 0
        return super().__call__(obs, info) if listed else own
