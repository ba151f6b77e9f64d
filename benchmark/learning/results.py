"""Rebuild the manual's results, figures and verdicts from the records in docs/figures, with no training.

    python benchmark/learning/results.py
    python benchmark/learning/results.py --add runs/paper

Each runs.jsonl gets its table beside it, and the one in docs/figures itself gets the figures too. In the manual,
whatever stands between <!-- NAME --> and <!-- end --> is written anew.
"""

import argparse
import re
from pathlib import Path

from benchmark import plot
from benchmark.learning import claims, exploration
from benchmark.plotting.experiments import Groups, grouped
from benchmark.plotting.folders import read_records
from benchmark.plotting.records import Record, read_file, read_lines

DOCS = Path(__file__).resolve().parents[2] / "docs"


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
        "auto": runs[figures],
        "paper": [run for run in runs[figures / "ablations"] if run.exp_name == "paper"],
    }
    explored = read_lines(figures / "exploration.jsonl")
    blocks = dict(claims=claims.table(presets, explored), exploration=exploration.table(explored))
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page = docs / "results.md"
    pages = {page: marked.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page.read_text("utf-8"))}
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
