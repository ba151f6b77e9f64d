"""Steps to a PASS along chains of five related tasks: from nothing, and from the task before.

    benchmark/priors.sh
    benchmark/priors.sh --chains pendulum --seeds 1 --variants nothing posterior

`weights` gives --prior only the earlier policy.pt, and `posterior` its whole folder. `reversed` starts the second
pendulum from a run that was paid for hanging down. Runs stay in --out, and a second call makes those that are missing.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import math
import shutil
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import pb_sac_continuous
import pb_sac_discrete

TASKS = "benchmark.learning.related_tasks"
VARIANTS = ["nothing", "weights", "posterior", "reversed"]
SMALL: dict[str, Any] = dict(
    total_timesteps=8_000, learning_starts=200, hidden_size=64, batch_size=128, eval_frequency=400, eval_episodes=8,
    action_weight=1.0, pb_update_freq=1_000, pb_trajectories=1, pb_horizon=25,
)  # fmt: skip


@dataclasses.dataclass
class Chain:
    script: ModuleType
    argument: str  # of the environment, in which its tasks differ
    thresholds: dict[Any, float]  # by that argument, in the chain's order
    settings: dict[str, Any]


CHAINS = {
    "pendulum": Chain(
        pb_sac_continuous, "g", {6: -220, 9: -250, 12: -300, 15: -420, 3: -220},
        SMALL | dict(env_id="Pendulum-v1", reward_min=-16.3, cert_episodes=200),
    ),
    "cart": Chain(
        pb_sac_continuous, "load", dict.fromkeys([1, 2, 4, 8, 0.5], 170),
        SMALL | dict(env_id=f"{TASKS}:LadenCart-v0", reward_min=0, cert_episodes=60),
    ),
    "sepsis": Chain(
        pb_sac_discrete, "hospital", dict.fromkeys(range(1, 6), 0.8),
        dict(
            env_id=f"{TASKS}:Hospital-v0", total_episodes=60_000, eval_frequency=10_000, eval_episodes=300,
            cert_episodes=2_000, pb_trajectories=1,
        ),
    ),
}  # fmt: skip


def trained(chain: Chain, folder: Path, **settings: Any) -> Path:
    if not (folder / "SHA256SUMS").exists():
        shutil.rmtree(folder, ignore_errors=True)
        settings = chain.settings | settings | dict(run_dir=str(folder), pb_workers=0, threads=1, cuda=False)
        with contextlib.redirect_stdout(io.StringIO()):
            chain.script.main(chain.script.Args(**settings))
    return folder


def steps_along(chain: Chain, variant: str, seed: int, out: Path) -> list[float]:
    """For each task but the first, the steps to a PASS; infinite if there was none."""

    def task(name: str, value: Any, prior: Path | None = None) -> Path:
        goal = dict(threshold=chain.thresholds[value], stop_when_certified=True, prior=prior and str(prior))
        return trained(chain, out / f"{name}-{value}-{seed}", seed=seed, env_kwargs={chain.argument: value}, **goal)

    (first, *others), steps = chain.thresholds, []
    if variant == "reversed":
        opposite = dict(env_id=f"{TASKS}:Hanging-v0", env_kwargs={"g": first}, total_timesteps=2_000, cert_episodes=1)
        earlier, others = trained(chain, out / f"hanging-{seed}", seed=seed, **opposite), others[:1]
    else:
        earlier = task("nothing", first)
    for value in others:
        if variant == "weights":
            (alone := earlier / "policy-alone").mkdir(exist_ok=True)
            earlier = Path(shutil.copy(earlier / "policy.pt", alone)).parent
        earlier = task(variant, value, None if variant == "nothing" else earlier)
        certificate = json.loads((earlier / "certificate.json").read_text())
        steps.append(certificate["global_step"] if certificate["verdict"] == "PASS" else math.inf)
    return steps


def cell(steps: list[float]) -> str:
    return f"{median(steps):,.0f} ({min(steps):,.0f} to {max(steps):,.0f})".replace("inf", "none")


def plot(name: str, results: dict[str, list[list[float]]], path: Path) -> None:
    """A dot for each seed, and a bar at their median."""
    from matplotlib.figure import Figure

    chain, figure = CHAINS[name], Figure(figsize=(7, 3.6), layout="constrained")
    axes, most = (
        figure.subplots(),
        max((x for runs in results.values() for run in runs for x in run if x < math.inf), default=1),
    )
    for place, (variant, runs) in enumerate(results.items()):
        tasks = [[min(x, 1.1 * most) for x in steps] for steps in zip(*runs, strict=True)]
        places = [task + 0.2 * (place - 1) for task in range(len(tasks))]
        axes.bar(places, [median(steps) for steps in tasks], 0.18, label=variant, alpha=0.6)
        axes.plot(places, tasks, "k.", markersize=4, clip_on=False)
    axes.set_xticks(range(len(chain.thresholds) - 1), [f"{chain.argument} = {x}" for x in list(chain.thresholds)[1:]])
    axes.set(title=f"{name}: each seed, and the median", ylabel="steps to a PASS", ylim=(0, 1.1 * most or 1))
    figure.legend(title="from", loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chains", nargs="+", choices=CHAINS, default=list(CHAINS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--out", type=Path, default=Path("runs/chains"), help="for the runs, and each chain's plot")
    args = parser.parse_args()
    print("| Chain | From | Task 2 | Task 3 | Task 4 | Task 5 | All four |\n" + "|---" * 7 + "|")
    for name in args.chains:
        results = {}
        for variant in (each for each in args.variants if each != "reversed" or name == "pendulum"):
            runs = results[variant] = [steps_along(CHAINS[name], variant, seed, args.out / name) for seed in args.seeds]
            cells = [cell(list(steps)) for steps in zip(*runs, strict=True)]
            cells += [""] * 4 if variant == "reversed" else [cell([sum(run) for run in runs])]
            print(f"| {name} | {variant} | {' | '.join(cells)} |", flush=True)
        if results:
            plot(name, results, args.out / f"{name}.png")


if __name__ == "__main__":
    main()
