"""Rebuild the manual's results, figures and verdicts from the records in docs/figures, with no training.

    python benchmark/results.py
    python benchmark/results.py --add runs/paper

Each runs.jsonl gets its table beside it, and the one in docs/figures itself gets the figures too. In the manual,
whatever stands between <!-- NAME --> and <!-- end --> is written anew.
"""

import argparse
import re
from pathlib import Path
from statistics import median

from benchmark import claims, exploration, plot, time_to_return
from benchmark.experiments import Groups, grouped
from benchmark.records import FINAL_MEAN, Record, read_file, read_lines, read_records

DOCS = Path(__file__).resolve().parents[1] / "docs"
TASKS = ["Humanoid-v5", "Walker2d-v5", "HalfCheetah-v5"]
PUBLISHED = {  # mean returns at a million steps, on the v4 tasks
    "[CleanRL's SAC](https://docs.cleanrl.dev/rl-algorithms/sac/)": (4_996, 3_591, 9_635),
    "[CrossQ](https://arxiv.org/abs/1902.05605)": (10_480, 6_257, 12_893),
    "[SimbaV2](https://arxiv.org/abs/2502.15280)": (10_546, 6_938, 12_022),
    "[XQC](https://arxiv.org/abs/2509.25174)": (11_461, 6_256, 12_528),
    "[FlashSAC](https://github.com/Holiday-Robot/FlashSAC)": (12_606, 7_346, 14_465),
}
INGREDIENTS = {  # the launcher's variant that leaves each out
    "raw_observations": "Normalised observations (`--no-norm-obs`)",
    "raw_rewards": "Normalised rewards (`--no-norm-rewards`)",
    "plain_critics": "LayerNorm in the critics (`--no-layer-norm`)",
    "one_step": "5-step returns (`--n-step 1`)",
}


def beside_the_published(records: list[Record]) -> str:
    full = [run for run in records if run.exp_name == "pb_sac" and run.finished and run.steps >= 1_000_000]
    ours = [[run for run in full if run.env_id == task] for task in TASKS]
    rows = {
        "PB-SAC's certificate, on v5": [plot.spread([run.certificate for run in runs]) for runs in ours],
        "Its mean in those episodes": [plot.spread([run.series(FINAL_MEAN)[1, -1] for run in runs]) for runs in ours],
        "Its seeds": [str(len(runs)) for runs in ours],
    }
    rows |= {f"{name}, on v4": [f"{mean:,}" for mean in means] for name, means in PUBLISHED.items()}
    lines = ["| At a million steps | Humanoid | Walker2d | HalfCheetah |", "|---" * 4 + "|"]
    return "\n".join(lines + [f"| {' | '.join([name, *cells])} |" for name, cells in rows.items()])


def without_each_ingredient(records: list[Record]) -> str:
    def cell(task: str, variant: str) -> str:
        whole, less = (
            [run.recent_return for run in records if (run.env_id, run.exp_name) == (task, name)]
            for name in ("fast", variant)
        )
        if not less:
            return ""
        share = f"{median(less) / median(whole):.0%}"
        return f"**{share}**" if max(less) < min(whole) else share

    lines = ["| Left out | Humanoid | Walker2d | HalfCheetah |", "|---" * 4 + "|"]
    rows = [[name, *(cell(task, variant) for task in TASKS)] for variant, name in INGREDIENTS.items()]
    return "\n".join(lines + [f"| {' | '.join(row)} |" for row in rows])


def to_record(groups: Groups) -> list[Record]:
    """The verdicts know an algorithm by its name, so two experiments under one name would be pooled."""
    for env_id, experiments in groups.items():
        named: dict[str, str] = {}
        for label, (run, *_) in experiments.items():
            if (other := named.setdefault(run.exp_name, label)) != label:
                raise ValueError(f"on {env_id}, '{other}' and '{label}' differ in settings: compare them with plot.py")
    return [run for experiments in groups.values() for runs in experiments.values() for run in runs]


def texts(docs: Path) -> dict[Path, str]:
    """What each page and table should hold."""
    figures = docs / "figures"
    runs = {path.parent: read_file(path) for path in figures.rglob("runs.jsonl")}
    presets = {
        "auto": [run for run in runs[figures] if run.env_id not in TASKS],
        "fast": [run for run in runs[figures] if run.env_id in TASKS],
        "cleanrl": runs[figures / "cleanrl"],
        "paper": [run for run in runs[figures / "ablations"] if run.exp_name == "paper"],
    }
    explored = read_lines(figures / "exploration.jsonl")
    blocks = dict(
        published=beside_the_published(runs[figures]),
        ingredients=without_each_ingredient(runs[figures / "ingredients"]),
        claims=claims.table(presets, explored),
        exploration=exploration.table(explored),
        time_to_return=time_to_return.table(read_lines(figures / "time_to_return.jsonl")),
    )
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = {
        page: marked.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page.read_text("utf-8"))
        for page in (docs / "results.md", docs / "performance.md")
    }
    return pages | {folder / "results.md": plot.tables(grouped(records)) for folder, records in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--add", nargs="+", type=Path, default=[], help="runs with the defaults, to record first")
    added, figures = parser.parse_args().add, DOCS / "figures"
    try:
        records = to_record(grouped(read_records([figures / "runs.jsonl", *added])))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    plot.draw_all(records, figures)
    for path, text in texts(DOCS).items():
        path.write_text(text, encoding="utf-8")
        print(path)


if __name__ == "__main__":
    main()
