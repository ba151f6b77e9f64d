"""The launchers, on real runs of a toy environment."""

from helpers import ROOT, finish, flags, read_json, snapshot, start

TINY = flags(total_timesteps=60, learning_starts=20, hidden_size=8, cert_episodes=5, return_min=0, threshold=1_000)


def launch(*words, code=0):
    common = ["--envs", "toy_envs:Pick-v0", "--seeds", "7", "--out", "my runs", "--variants", "pb_sac", "dqn"]
    return finish(start(ROOT / "benchmark" / "launch.py", "sepsis", *common, "--jobs", "2", *TINY, *words), code)


def test_a_sweep_names_a_failed_run_skips_finished_ones_and_can_be_made_longer(tmp_path):
    pb_sac, dqn = (tmp_path / "my runs" / f"toy_envs_Pick-v0__{name}__7" for name in ("pb_sac", "dqn"))
    output = launch("--end-e", "5", code=1)
    assert f"see my runs/{dqn.name}.log" in output and "1 of 2 runs are finished" in output
    assert read_json(pb_sac / "certificate.json")["verdict"] == "NOT SHOWN"  # a result, not a crash
    before = snapshot(pb_sac)
    assert pb_sac.name not in launch() and snapshot(pb_sac) == before and (dqn / "policy.pt").exists()
    launch("--total-timesteps", "90")
    assert read_json(pb_sac / "certificate.json")["attempt"] == 2


def test_a_flag_that_no_script_has_is_refused_before_any_run(tmp_path):
    assert "no script of this suite takes --gama 0.9" in launch("--gama", "0.9", code=2)
    assert not list(tmp_path.iterdir())
