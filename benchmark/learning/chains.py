"""Steps to a PASS along a chain of pendulums with ever other gravity: from nothing, and from the task before.

    benchmark/priors.sh
    benchmark/priors.sh --seeds 1 --variants nothing posterior

`weights` gives --prior only the earlier policy.pt, and `posterior` its whole folder. `reversed` starts the second task
from a run that was paid for hanging down. Runs stay in --out, and a second call makes only those that are missing.
"""

import argparse
import contextlib
import io
import json
import shutil
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym

import pb_sac_continuous as pb

THRESHOLDS = {6: -220, 9: -250, 12: -300, 15: -420, 3: -220}  # by gravity, in the chain's order
SMALL: dict[str, Any] = dict(
    env_id="Pendulum-v1", total_timesteps=8_000, learning_starts=200, hidden_size=64, batch_size=128, reward_min=-16.3,
    eval_frequency=400, eval_episodes=8, cert_episodes=200, pb_update_freq=1_000, pb_trajectories=1, pb_horizon=25,
    pb_workers=0, threads=1, cuda=False,
)  # fmt: skip
VARIANTS = ["nothing", "weights", "posterior", "reversed"]


def hanging(**options: Any) -> gym.Env:
    pendulum = gym.make("Pendulum-v1", **options).unwrapped
    return gym.wrappers.TransformReward(pendulum, lambda reward: -16.3 - float(reward))


gym.register("Hanging-v0", hanging, max_episode_steps=200)


def trained(folder: Path, **settings: Any) -> Path:
    if not (folder / "SHA256SUMS").exists():
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()):
            pb.main(pb.Args(run_dir=str(folder), **SMALL | settings))
    return folder


def chain(variant: str, seed: int, out: Path) -> dict[int, float]:
    """For each gravity but the first, the steps to a PASS; infinite if there was none."""

    def task(name: str, g: int, prior: Path | None = None) -> Path:
        goal = dict(threshold=THRESHOLDS[g], stop_when_certified=True, prior=prior and str(prior))
        return trained(out / f"{name}-g{g}-{seed}", seed=seed, env_kwargs={"g": g}, **goal)

    (first, *others), steps = THRESHOLDS, {}
    earlier = task("nothing", first)
    if variant == "reversed":
        opposite = dict(env_id="Hanging-v0", env_kwargs={"g": first}, total_timesteps=2_000, cert_episodes=1)
        earlier, others = trained(out / f"hanging-{seed}", seed=seed, **opposite), others[:1]
    for g in others:
        if variant == "weights":
            (alone := earlier / "policy-alone").mkdir(exist_ok=True)
            earlier = Path(shutil.copy(earlier / "policy.pt", alone)).parent
        earlier = task(variant, g, None if variant == "nothing" else earlier)
        certificate = json.loads((earlier / "certificate.json").read_text())
        steps[g] = certificate["global_step"] if certificate["verdict"] == "PASS" else float("inf")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--out", type=Path, default=Path("runs/chains"))
    args, gravities = parser.parse_args(), list(THRESHOLDS)[1:]
    print("| From | " + " | ".join(f"g = {g}" for g in gravities) + " |\n" + "|---" * (len(gravities) + 1) + "|")
    for variant in args.variants:
        runs = [chain(variant, seed, args.out) for seed in args.seeds]
        found = ([run[g] for run in runs if g in run] for g in gravities)
        cells = [f"{median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" if x else "" for x in found]
        print(f"| {variant} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
