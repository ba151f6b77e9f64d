"""Files stored by a release keep working."""

import shutil

import pytest
import torch
from helpers import ROOT, SCRIPTS, call, each, load, read_json, rows, weights

import certify

STORED = ROOT / "tests" / "fixtures" / "format1"


@pytest.mark.slow
@each(SCRIPTS)
def test_a_stored_run_opens_and_goes_on_with_its_own_settings(script, tmp_path):
    folder = shutil.copytree(STORED / script, tmp_path / "run")
    before, config, policy = rows(folder), read_json(folder / "config.json"), certify.load_policy(folder)
    probes = load(folder / "policy.pt")["probes"]
    assert policy(policy.observation_space.from_jsonable(probes["observations"])[0], {}) == pytest.approx(
        probes["actions"][0], abs=1e-4
    )
    assert call(script, resume=str(folder)) == 0 and rows(folder) == before
    assert torch.equal(weights(folder), weights(STORED / script))
    assert call(script, resume=str(folder), total_timesteps=200) == 0
    assert rows(folder)[: len(before)] == before and rows(folder)[-1]["global_step"] == 200
    now = read_json(folder / "config.json")
    changed = {name for name, value in config.items() if now[name] != value}
    assert changed <= {"total_timesteps", "resume", "run_dir", "versions"}
