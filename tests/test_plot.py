import imageio.v3 as imageio
import numpy as np
from helpers import column, read_json, train

from benchmark import plot


def test_finished_and_unfinished_runs_are_drawn_and_tabulated(tmp_path, monkeypatch):
    done, partial = (
        train("pb_sac_discrete", tmp_path / "runs" / str(seed), seed=seed, exp_name="a|$b$") for seed in (1, 2)
    )
    (partial / "policy.pt").unlink()
    (partial / "metrics.jsonl").write_text((partial / "metrics.jsonl").read_text()[:-500])
    monkeypatch.setattr("sys.argv", ["plot.py", "runs"])
    plot.main()
    assert all(
        imageio.imread(tmp_path / "figures" / f"{name}.png").std() > 10 for name in ("bounds", "returns", "mixing")
    )
    row = (tmp_path / "figures" / "results.md").read_text().splitlines()[2]
    assert r"| a\|$b$ | 2 (1) |" in row and f"| {read_json(done / 'certificate.json')['lower_bound']:.5g} |" in row
    record = plot.read_runs([done])["toy_envs:Pick-v0"]["a|$b$"][0]
    np.testing.assert_array_equal(
        record.series("certificate/lower_bound"), [[150, 300], column(done, "certificate/lower_bound")]
    )
