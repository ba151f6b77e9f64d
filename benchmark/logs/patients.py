"""Simulated patients with measured features, whose outcome under any policy is known.

python benchmark/logs/patients.py trial.csv --patients 8000                  # a randomised trial
python benchmark/logs/patients.py records.csv --patients 8000 --confounded   # doctors chose, and no chance was recorded
"""

import dataclasses
import math
from pathlib import Path

import numpy as np
import scipy.special
import tyro

from benchmark.validity.tabular import Steps, write_log
from pb_certify.commands.exits import exit_codes
from pb_certify.errors import refuse, require_memory
from pb_certify.logs.log import FEATURE, Log
from pb_certify.policies.features import FeaturePolicy
from pb_certify.policies.groups import group_of

FEATURES = ("age", "lactate", "creatinine", "ward")
WARDS = ["", "cardiac", "medical", "surgical"]
ACTIONS = ["drug", "usual care"]


@dataclasses.dataclass
class Args:
    """Write a table of simulated patients, with one decision each."""

    file: tyro.conf.Positional[Path]
    """the CSV file to write"""
    patients: int = 8_000
    """its rows"""
    confounded: bool = False
    """let the features drive the treatment, and leave its probability out"""
    extra_features: int = 0
    """columns x1, x2 … of noise"""
    seed: int = 1
    """seed of the patients"""


def draw_features(count: int, rng: np.random.Generator) -> Steps:
    """A tenth of the creatinine values are missing, and the ward is a place in WARDS."""
    creatinine = np.where(rng.random(count) < 0.1, math.nan, rng.lognormal(4.5, 0.4, count).round())
    age, lactate = rng.normal(64, 14, count).round(), rng.lognormal(0.7, 0.6, count).round(1)
    return dict(age=age, lactate=lactate, creatinine=creatinine, ward=rng.integers(1, 4, count))


def recovery(x: Steps, effect: float) -> np.ndarray:
    """(patients, actions): the chance to recover. The drug helps at high lactate, and harms the old and the rest."""
    old, ill = (x["age"] - 64) / 14, (np.log(x["lactate"] + 0.05) - 0.7) / 0.6
    usual = 0.7 - 0.5 * old - 0.6 * ill - 0.4 * (x["creatinine"] > 130) + 0.3 * (x["ward"] == 3)
    return scipy.special.expit(np.column_stack([usual + effect * (0.6 * ill - 0.4 * old), usual]))


def drug_chance(x: Steps, confounded: bool) -> np.ndarray:
    sicker = (
        0.8 * np.tanh(x["lactate"] - 2.2) + 0.03 * (x["age"] - 64) + 0.6 * (x["creatinine"] > 130) * (x["ward"] < 3)
    )
    return scipy.special.expit(sicker * confounded)


def treat(count: int, rng: np.random.Generator, confounded: bool = False, effect: float = 1.0) -> Steps:
    x = draw_features(count, rng)
    action = (rng.random(count) >= (chance := drug_chance(x, confounded))).astype(int)
    reward = 1.0 * (rng.random(count) < recovery(x, effect)[np.arange(count), action])
    return x | dict(action=action, reward=reward, behavior_prob=np.where(action, 1 - chance, chance))


def patient_log(rows: Steps, steps: int = 1) -> Log:
    """As the reader would give it, with so many rows to an episode."""
    columns = {FEATURE * (name in FEATURES) + name: values for name, values in rows.items()}
    columns["step"] = np.arange(len(rows["action"])) % steps
    labels: dict = {"action": ACTIONS, FEATURE + "ward": WARDS}
    return Log(columns, np.full(len(rows["action"]) // steps, steps), labels)


def true_values(policy: FeaturePolicy, confounded: bool = False, effect: float = 1.0) -> tuple[float, float, float]:
    """The chance to recover under the policy, the logging policy and the best one, over 200,000 new patients."""
    x = draw_features(200_000, np.random.default_rng(0))
    chances, drug = recovery(x, effect), drug_chance(x, confounded)
    own = policy.probabilities[group_of(policy.groups, [x[name] for name in policy.features], policy.categories)]
    return (
        (own * chances).sum(1).mean(),
        (drug * chances[:, 0] + (1 - drug) * chances[:, 1]).mean(),
        chances.max(1).mean(),
    )


def as_table(rows: Steps) -> Steps:
    """As a person would keep it: with names, and an empty cell for a missing value."""
    named = dict(ward=np.array(WARDS)[rows["ward"]], action=np.array(ACTIONS)[rows["action"]])
    gaps = np.where(np.isnan(rows["creatinine"]), np.array(None), rows["creatinine"])
    return {"patient": np.arange(len(gaps)) + 1} | rows | named | {"creatinine": gaps}


@exit_codes()
def main(args: Args) -> None:
    if args.file.exists() or not args.file.parent.is_dir():
        refuse(f"{args.file} exists already, or its folder does not: choose another name.")
    if args.patients < 1 or min(args.seed, args.extra_features) < 0:
        refuse("--patients must be at least 1, and --seed and --extra-features 0 or more.")
    require_memory(args.patients * (500 + 8 * args.extra_features), "The table", "lower --patients")
    rng = np.random.default_rng(args.seed)
    table = as_table(treat(args.patients, rng, args.confounded))
    if args.confounded:
        del table["behavior_prob"]
    write_log(
        args.file, table | {f"x{i + 1}": rng.normal(size=args.patients).round(3) for i in range(args.extra_features)}
    )


if __name__ == "__main__":
    main(tyro.cli(Args))
