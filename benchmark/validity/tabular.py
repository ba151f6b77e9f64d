"""A decision process given by its tables: a policy's exact value, and many of its episodes at once."""

import csv
import dataclasses
import functools
import gzip
from pathlib import Path
from typing import Any

import numpy as np

Steps = dict[str, np.ndarray]  # the columns of a log, episode after episode


class Rows:
    """Draws from many rows of probabilities at once. Row r takes up (r, r + 1], so one sorted search does it."""

    def __init__(self, chances: np.ndarray) -> None:
        rows, self.outcomes = chances.nonzero()
        totals = chances.cumsum(1)
        self.edges = rows + totals[rows, self.outcomes] / totals[rows, -1]

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.outcomes[self.edges.searchsorted(rows + rng.uniform(1e-11, 1, len(rows)))]


@dataclasses.dataclass
class TabularProcess:
    """Policies are (states, actions) probabilities, and returns are undiscounted."""

    transitions: np.ndarray  # (states, actions, states)
    rewards: np.ndarray  # (states, actions, states)
    start: np.ndarray  # (states,)
    terminal: np.ndarray  # (states,)

    def value(self, policy: np.ndarray, horizon: int | None = None) -> float:
        live = ~self.terminal
        moves = np.einsum("sa,sat->st", policy, self.transitions)[live][:, live]
        rewards = np.einsum("sa,sat,sat->s", policy, self.transitions, self.rewards)[live]
        values = np.linalg.solve(np.eye(len(moves)) - moves, rewards)
        if horizon:
            values -= np.linalg.matrix_power(moves, horizon) @ values
        return float(self.start[live] @ values)

    def probabilities_of(self, policy: Any) -> np.ndarray:
        """A policy from improve_offline.py as a table over all states and actions."""
        table = np.zeros(self.transitions.shape[:2])
        table[:, policy.actions] = [policy.chances(state) for state in range(len(table))]
        return table

    @functools.cached_property
    def successors(self) -> Rows:
        return Rows(self.transitions.reshape(-1, len(self.start)))

    def play(self, policy: np.ndarray, episodes: int, rng: np.random.Generator, horizon: int = 500) -> Steps:
        choices = Rows(policy)
        parts: list[tuple[np.ndarray, ...]] = []
        episode, state = np.arange(episodes), rng.choice(len(self.start), episodes, p=self.start)
        while len(episode) and len(parts) < horizon:
            action = choices.draw(state, rng)
            following = self.successors.draw(state * policy.shape[1] + action, rng)
            step, reward = np.full(len(episode), len(parts)), self.rewards[state, action, following]
            parts.append((episode, step, state, action, reward, policy[state, action]))
            episode, state = episode[~self.terminal[following]], following[~self.terminal[following]]
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order, names = columns[0].argsort(stable=True), "episode step state action reward behavior_prob".split()
        return {name: column[order] for name, column in zip(names, columns, strict=True)}


def write_log(path: Path, steps: Steps) -> None:
    """A CSV file, packed if its name ends in .gz."""
    with gzip.open(path, "wt", 1, newline="") if path.suffix == ".gz" else path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(steps)
        for first in range(0, len(steps["reward"]), 100_000):
            writer.writerows(zip(*(column[first : first + 100_000].tolist() for column in steps.values()), strict=True))
