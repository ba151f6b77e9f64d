"""How often chance alone makes an honest file look doubtful, over all signs together.

    python benchmark/honest_files.py

Exits with 1 if that is more than 1 in 200 for a kind of file.
"""

import dataclasses
import sys
from collections.abc import Callable

import numpy as np
import tyro

from benchmark import patients
from benchmark.offline_coverage import LOGGING, TARGET, as_log, ward
from pb_certify.logs.importance import Counted, doubts_about_weights
from pb_certify.logs.learning import split_episodes
from pb_certify.logs.log import Log
from pb_certify.logs.mistakes import check_and_mend
from pb_certify.logs.probabilities import shares_actions
from pb_certify.logs.settings import LogSettings
from pb_certify.tables.episodes import doubts_about_rewards
from pb_certify.tables.returns import doubts_about_returns

Rng = np.random.Generator


@dataclasses.dataclass
class Args:
    """Count the honest files of each kind and size that would be withheld."""

    sizes: tuple[int, ...] = (100, 1_000, 10_000, 100_000)
    """episodes in a file"""
    files: tuple[int, ...] = (4_000, 4_000, 1_000, 200)
    """how many of each size"""


def of_returns(draw: Callable[[int, Rng], np.ndarray]) -> Callable[[int, Rng], bool]:
    return lambda count, rng: bool(doubts_about_returns(draw(count, rng).astype(float)))


def is_doubted(log: Log, target: np.ndarray, rng: Rng) -> bool:
    """With a chosen seed, and a column of 50 sites beside the others, which gives chance the most room."""
    count, reward = len(log.lengths), log.columns["reward"]
    check_and_mend(log, LogSettings())
    split_episodes(log, 1)
    by_weights = doubts_about_weights(Counted(log.weights(target), log.total(reward), None, None))
    by_site = shares_actions(log, rng.integers(50, size=count), np.arange(count))
    return bool(log.reading.doubts or by_weights or by_site or doubts_about_rewards(reward, log.lengths, "reward"))


def of_steps(count: int, rng: Rng) -> bool:
    log = as_log(ward(0.1).play(LOGGING, count, rng))
    return is_doubted(log, TARGET[log.columns["state"], log.columns["action"]], rng)


def of_patients(count: int, rng: Rng, rounded: bool = False) -> bool:
    rows = patients.treat(count, rng)
    if rounded:
        rows |= dict(
            age=rows["age"].round(-1), lactate=rows["lactate"].round(), creatinine=rows["creatinine"].round(-2)
        )
        rows["reward"] = (3 * rows["reward"] + rng.normal(size=count)).round()
    return is_doubted(patients.patient_log(rows), 1.0 * rows["action"], rng)


KINDS: dict[str, Callable[[int, Rng], bool]] = {
    "Returns, distinct": of_returns(lambda n, rng: rng.lognormal(size=n)),
    "Returns, rounded to 0.01": of_returns(lambda n, rng: rng.normal(0, 30, n).round(2)),
    "Returns, whole numbers": of_returns(lambda n, rng: rng.normal(0, 30, n).round()),
    "Returns, 0/1 at even odds": of_returns(lambda n, rng: rng.random(n) < 0.5),
    "Returns, 0/1 with 1% of 0": of_returns(lambda n, rng: rng.random(n) < 0.99),
    "Logs of steps, 0/1": of_steps,
    "Patients, 0/1": of_patients,
    "Patients, rounded": lambda n, rng: of_patients(n, rng, rounded=True),
}


def main(args: Args) -> int:
    batches = list(zip(args.sizes, args.files, strict=True))
    heads = [f"{size:,} episodes ({files:,} files)" for size, files in batches]
    print(f"| Files | {' | '.join(heads)} | All |\n|{'---|' * (len(heads) + 2)}")
    rng, worst = np.random.default_rng(1), 0.0
    for kind, doubted in KINDS.items():
        counts = [
            sum(doubted(size, rng) for _ in range(files)) for size, files in zip(args.sizes, args.files, strict=True)
        ]
        worst = max(worst, share := sum(counts) / sum(args.files))
        print(f"| {kind} | {' | '.join(map(str, counts))} | {share:.2%} |", flush=True)
    return int(worst > 1 / 200)


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
