"""What improve_offline.py certifies from logs of the ICU-Sepsis clinicians, beside the policy's true value.

python benchmark/logs/offline.py --episodes 20000 100000 500000
"""

import contextlib
import dataclasses
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import tyro

import improve_offline
from benchmark.learning.sepsis_value import saved_probabilities, sepsis, true_value
from benchmark.logs import sepsis_logs


@dataclasses.dataclass
class Args:
    """Improve on the clinicians' policy from logs of several sizes, and print a table."""

    episodes: tuple[int, ...] = (20_000, 100_000, 500_000)
    """the sizes of the logs"""
    seeds: int = 10
    """logs of each size, with seeds from 1"""
    _: dataclasses.KW_ONLY
    standalone: bool = False
    """as in improve_offline.py"""


def measure(episodes: int, seed: int, standalone: bool) -> tuple[float, ...]:
    """One log's bounds on the mean and on the gain; the true values of the certified policy and of its table alone."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        folder, log = Path(name), Path(name) / "log.csv"
        sepsis_logs.main(sepsis_logs.Args(log, episodes, seed))
        with contextlib.redirect_stdout(io.StringIO()):
            settings = improve_offline.Args(str(log), name, return_min=0, return_max=1, standalone=standalone)
            improve_offline.main(settings)
        certificate, table = json.loads((folder / "certificate.json").read_text()), saved_probabilities(folder)
        clinicians = sepsis().expert_policy
        kept = clinicians * (table == 0) * bool(certificate["unlisted_share"])
        certified = kept + table * (1 - kept.sum(1, keepdims=True))
        bounds = certificate["lower_bound"], certificate["improvement"]["lower_bound"]
        return *bounds, true_value(certified), true_value(table)


def trial(episodes: int, seed: int) -> tuple[float, float, bool]:
    """One log's certificate, the true value of its policy, and whether that was shown to be better."""
    bound, gain, value, _ = measure(episodes, seed, standalone=False)
    return bound, value, gain > 0


def main(args: Args) -> None:
    clinicians = true_value(sepsis().expert_policy)
    print("| Episodes | PASS | Certified gain | True gain | True gain of the table alone | Mean, gain too high |")
    print("|---|---|---|---|---|---|")
    for episodes in args.episodes:
        trials = [measure(episodes, seed + 1, args.standalone) for seed in range(args.seeds)]
        means, gains, values, alone = (np.array(trials) - [clinicians, 0, clinicians, clinicians]).T
        figures = [f"{np.median(part):.4f} ({part.min():.4f} to {part.max():.4f})" for part in (gains, values, alone)]
        too_high = f"{(means > values).sum()}, {(gains > values).sum()}"
        print(
            f"| {episodes:,} | {(gains > 0).sum()} of {args.seeds} | {' | '.join(figures)} | {too_high} |", flush=True
        )


if __name__ == "__main__":
    main(tyro.cli(Args))
