"""How often improve_offline.py passes a drug that does nothing on average, from files as trials are really kept.

    python benchmark/useless_drug.py

Exits with 1 if a design passes more often than delta allows.
"""

import contextlib
import dataclasses
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from tqdm import trange

import improve_offline
from benchmark.coverage import too_often

# Each design, and the answer that its refusal asks for.
DESIGNS: dict[str, dict] = {
    "One row a patient": {},
    "Repeated visits": {"one_decision": True},
    "Several stays a patient": {"group_column": "patient"},
    "Sorted by outcome": {},
    "Sorted by site": {},
}


@dataclasses.dataclass
class Args:
    """Count the verdicts for each design."""

    trials: int = 200
    """of each design"""


def trial_table(design: str, rng: np.random.Generator) -> pd.DataFrame:
    """With several stays, the drug helps half of 60 patients and harms the others. Otherwise there are 300."""
    stays = 20 if design == "Several stays a patient" else 1
    patient = np.arange(60 if stays > 1 else 300).repeat(stays)
    age, site, effect = (
        draw[patient] for draw in (rng.normal(60, 10, 300), rng.integers(5, size=300), rng.choice([-0.3, 0.3], 300))
    )
    action = rng.integers(2, size=len(patient))
    reward = rng.random(len(patient)) < 0.35 + 0.08 * site + (stays > 1) * effect * (2 * action - 1)
    table = pd.DataFrame(dict(patient=patient, age=age.round(), site=site, action=action, reward=1 * reward))
    if design.startswith("Sorted"):
        table = table.sort_values("reward" if "outcome" in design else "site").assign(patient=patient)
    if design == "Repeated visits":
        table = pd.concat([table.assign(step=1, reward=0), table.assign(step=2, reward=0), table.assign(step=3)])
    return table.assign(behavior_prob=0.5)


def one_trial(design: str, seed: int) -> str:
    """The verdict, or "withheld". A file that needs an answer must be refused without it."""
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        trial_table(design, np.random.default_rng(seed)).to_csv(path := f"{folder}/trial.csv", index=False)
        args = improve_offline.Args(path, f"{folder}/run", features=("age", "site"), return_min=0, return_max=1)
        if DESIGNS[design]:
            with contextlib.suppress(SystemExit):
                improve_offline.main(args)
                return "not asked"
        improve_offline.main(dataclasses.replace(args, **DESIGNS[design]))
        certificate = json.loads(Path(folder, "run", "certificate.json").read_text())
    return "withheld" if certificate["withheld"] else certificate["verdict"]


def main(args: Args) -> int:
    print("| Design | PASS | Withheld | Not asked |\n|---|---|---|---|")
    failed = False
    for design in DESIGNS:
        found = np.array([one_trial(design, seed) for seed in trange(args.trials, leave=False, disable=None)])
        passes, withheld, unasked = ((found == name).sum() for name in ("PASS", "withheld", "not asked"))
        print(f"| {design} | {passes} of {args.trials} | {withheld} | {unasked} |", flush=True)
        failed |= too_often(found == "PASS") or bool(unasked)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args)))
