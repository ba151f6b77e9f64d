"""Write a log of the clinicians' policy on ICU-Sepsis, drawn from the environment's tables.

python benchmark/logs/sepsis_logs.py clinicians.csv --episodes 100000
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import tyro

from benchmark.learning.sepsis_value import sepsis, sepsis_tables
from benchmark.validity.tabular import write_log
from pb_certify.commands.exits import exit_codes
from pb_certify.errors import refuse, require_memory


@dataclasses.dataclass
class Args:
    """Write a log of the clinicians' policy on ICU-Sepsis."""

    file: tyro.conf.Positional[Path]
    """the CSV file to write; a name that ends in .gz packs it"""
    episodes: int = 100_000
    """simulated patients"""
    seed: int = 1
    """seed of their episodes"""


@exit_codes()
def main(args: Args) -> None:
    if args.file.exists() or not args.file.parent.is_dir():
        refuse(f"{args.file} exists already, or its folder does not: choose another name.")
    if args.episodes < 1 or args.seed < 0:
        refuse("--episodes must be at least 1, and --seed 0 or more.")
    require_memory(2_000 * args.episodes, "The log", "lower --episodes")
    steps = sepsis_tables().play(sepsis().expert_policy, args.episodes, np.random.default_rng(args.seed))
    write_log(args.file, steps)
    survived = steps["reward"].sum() / args.episodes
    print(
        f"{args.file}: {args.episodes:,} episodes, {len(steps['step']):,} rows, {survived:.2%} survive", file=sys.stderr
    )


if __name__ == "__main__":
    main(tyro.cli(Args))
