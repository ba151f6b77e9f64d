"""The manual's tables follow from the committed records, and a verdict from its rule."""

import dataclasses
import shutil

import pytest
from helpers import ROOT

from benchmark.learning import claims, results
from benchmark.plotting.records import Record, read_file, write_records


def run(recent_return=0.0, **cycles):
    curves = {f"pac_bayes/{name}": [list(range(len(values))), values] for name, values in cycles.items()}
    curves["certificate/lower_bound"] = [[0], [0.0]]
    return Record("Task-v0", "pb_sac", 1, 75, 1_000, True, recent_return, None, None, curves)


def full_length():
    records = read_file(ROOT / "docs" / "figures" / "runs.jsonl")
    return [record for record in records if record.exp_name == "pb_sac"]


def test_the_manual_holds_what_the_records_give():
    stale = [path for path, text in results.texts(ROOT / "docs").items() if path.read_text("utf-8") != text]
    assert not stale, "run benchmark/learning/results.py"


@pytest.mark.slow
def test_an_added_run_reaches_the_records_and_the_pages_once(tmp_path, monkeypatch):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    before = read_file(docs / "figures" / "runs.jsonl")
    best = max(before, key=lambda record: record.certificate or 0)
    write_records(tmp_path / "new.jsonl", [dataclasses.replace(best, seed=99, certificate=77_777.0), best])
    monkeypatch.setattr(results, "DOCS", docs)
    monkeypatch.setattr("sys.argv", ["results.py", "--add", "new.jsonl"])
    results.main()
    assert len(read_file(docs / "figures" / "runs.jsonl")) == len(before) + 1
    assert "to 77,777)" in (docs / "figures" / "results.md").read_text("utf-8")


def test_a_run_with_other_settings_is_not_added_under_our_name(tmp_path, monkeypatch, capsys):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    records = docs / "figures" / "runs.jsonl"
    before, ours = records.read_bytes(), full_length()[0]
    write_records(tmp_path / "new.jsonl", [dataclasses.replace(ours, seed=99, settings=ours.settings | {"tau": 0.5})])
    monkeypatch.setattr(results, "DOCS", docs)
    monkeypatch.setattr("sys.argv", ["results.py", "--add", "new.jsonl"])
    with pytest.raises(SystemExit, match="2"):
        results.main()
    assert "tau=0.5" in capsys.readouterr().err and records.read_bytes() == before


@pytest.mark.parametrize("change", [{"finished": False}, {"exp_name": "mine"}], ids=str)
def test_only_our_finished_runs_are_judged(change):
    ours = full_length()
    both = ours + [dataclasses.replace(record, **change) for record in ours]
    assert claims.table({"fast": both}, []) == claims.table({"fast": ours}, [])


@pytest.mark.parametrize(
    ("ours", "no_worse", "better"),
    [
        ([110, 111, 112], claims.YES, claims.YES),
        ([99.9, 100, 100.1], claims.YES, claims.OPEN),
        ([98.9, 99, 99.1], claims.YES, claims.NO),
        ([60, 110, 160], claims.OPEN, claims.OPEN),
        ([40, 90, 140], claims.OPEN, claims.OPEN),
        ([102, 108, 114], claims.OPEN, claims.OPEN),  # a pooled variance would borrow SAC's small one
        ([90, 91, 92], claims.NO, claims.NO),
        ([200], claims.OPEN, claims.OPEN),
    ],
)
@pytest.mark.parametrize("shift", [0, -200], ids=["rewards", "costs"])
def test_a_claim_about_returns_needs_its_whole_interval(ours, no_worse, better, shift):
    ours, sac = ([run(value + shift) for value in values] for values in (ours, [99.9, 100, 100.1]))
    assert [claims.beats(ours, sac, by)[0] for by in (-claims.MARGIN, 0)] == [no_worse, better]


def test_exact_values_are_compared_where_there_are_any():
    ours = [dataclasses.replace(run(200 + value), true_value=value) for value in (90, 91, 92)]
    assert claims.beats(ours, [run(value) for value in (99, 100, 101)], 0)[0] == claims.NO


def test_the_gap_must_grow_with_the_mixing_time_in_units_of_r():
    rising, falling = (run(mixing_time=[1, 2, 3], uncertainty_term=[1, 2, 3], r_max=r) for r in ([1, 1, 1], [1, 4, 9]))
    assert claims.tighter_where_mixing_is_faster([rising])[0].startswith(claims.YES)
    assert claims.tighter_where_mixing_is_faster([falling])[0] == claims.OPEN


def test_one_poor_cycle_contradicts_a_claim_about_the_bound():
    good, late, lapsed = (run(paper_bound=each, empirical_return=[10, 10]) for each in ([6, 9], [4, 9], [6, -1]))
    assert [claims.informative_early([good, other])[0] for other in (lapsed, late)] == [claims.YES, claims.NO]
    assert [claims.never_trivial([good, other])[0] for other in (late, lapsed)] == [claims.YES, claims.NO]


def test_exploration_is_compared_on_sparse_tasks_and_shared_seeds_alone():
    def runs(variant, task, outcomes):
        return [dict(variant=variant, task=task, seed=seed, solved=solved) for seed, solved in enumerate(outcomes)]

    others = runs("sac", "sparse", [False] * 20) + runs("sac", "dense", [None]) + runs("draws", "dense", [None])
    assert claims.explores(others + runs("draws", "sparse", [True] * 2), "draws")[0] == claims.OPEN
    verdict, evidence = claims.explores(others + runs("draws", "sparse", [True] * 4), "draws")
    assert verdict == claims.YES and "4 of 4 sparse runs, and SAC 0" in evidence
    worse = runs("sac", "sparse", [True] * 9) + runs("draws", "sparse", [False] * 9)
    assert claims.explores(worse, "draws")[0] == claims.OPEN
