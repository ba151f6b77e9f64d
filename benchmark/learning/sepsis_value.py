"""The exact survival probability of saved ICU-Sepsis policies, from the environment's tables.

python benchmark/learning/sepsis_value.py RUN_DIR_OR_FILE ...
"""

import argparse
import contextlib
import functools
import io
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmark.validity.tabular import TabularProcess
from pb_certify.policies.saved import read_policy

ENV_ID = "Sepsis/ICU-Sepsis-v2"


@functools.cache
def sepsis() -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # the old Gym prints a notice when it is imported
        return gym.make(f"icu_sepsis:{ENV_ID}").unwrapped


def admissible() -> np.ndarray:
    """(states, actions): which actions have enough data behind them."""
    return np.array([np.isin(np.arange(25), listed) for listed in sepsis().dynamics["admissible_actions"]])


@functools.cache
def sepsis_tables() -> TabularProcess:
    tables = sepsis().dynamics
    terminal = np.array([sepsis()._is_terminal_state(state) for state in range(len(tables["d_0"]))])
    return TabularProcess(tables["tx_mat"], tables["r_mat"], tables["d_0"], terminal)


def true_value(probabilities: np.ndarray) -> float:
    """The mean return of a policy given as (states, actions) probabilities, by one linear solve."""
    return sepsis_tables().value(probabilities)


def saved_probabilities(path: Path) -> np.ndarray:
    saved = torch.load(path / "policy.pt" if path.is_dir() else path, weights_only=True)
    if saved["kind"] == "stochastic":  # learned from logs, which name no environment
        return sepsis_tables().probabilities_of(read_policy(path)[0])
    if saved["env_id"] != ENV_ID or saved["env_kwargs"] or saved["from_env_fn"]:
        raise ValueError(f"it was not trained on the plain {ENV_ID}")
    scores = saved["weights"]["weight"].numpy()
    return np.eye(25)[np.where(admissible() | (not saved["action_mask"]), scores, -np.inf).argmax(1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policies", nargs="+", type=Path)
    for path in parser.parse_args().policies:
        try:
            print(f"{true_value(saved_probabilities(path)):.6f}  {path}")
        except Exception as error:
            parser.error(f"can't value {path}: {error}")


if __name__ == "__main__":
    main()
