"""Environments, policies and run folders that would lead to a claim that is false."""

import hashlib
import json
from pathlib import Path

import habit_envs
import pytest
from certify_helpers import run_fixture, write  # noqa: F401
from helpers import PB_SAC, SCRIPTS, call, column, each, load, read_json, rows, snapshot, train
from toy_envs import TRIAL_SEEDS

import certify
from pb_sac_discrete import seed_for


def certified(env="Side", policy="right", workers=0, episodes=60):
    target = f"habit_envs:{policy}", "--env-id", f"habit_envs:{env}-v0"
    return "policy", *target, "--episodes", episodes, "--workers", workers


def trained(script, env, code=0, **changes):
    kwargs = ({"box": True} if script == "pb_sac_continuous" else {}) | changes.pop("env_kwargs", {})
    changes = dict(pb_update_freq=0, total_timesteps=120) | changes
    return train(script, Path("run"), code=code, env_id=f"habit_envs:{env}-v0", env_kwargs=kwargs, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env"), [("pb_sac_discrete", "Noted"), ("pb_sac_continuous", "OwnStream")])
def test_nor_do_training_the_cycles_and_the_final_certificate(script, env):
    folder = trained(
        script, env, pb_workers=2, pb_update_freq=50, total_timesteps=80, assume_independent=env == "OwnStream"
    )
    draws = [line.split() for line in Path("draws").read_text().splitlines()]
    draws = [draw for seed, draw in draws if int(seed) not in TRIAL_SEEDS]
    again = 2 * 4 * 10 * (env == "Noted")  # ten episodes of each certificate, to see that they repeat
    assert len(draws) - again == len(set(draws)) > 2 * 4 * 80 and len(rows(folder, "certificates.jsonl")) == 1


@each(PB_SAC)
def test_copies_that_differ_are_refused_a_verdict_and_otherwise_get_no_bound(script, capsys):
    assert not trained(script, "Lottery", code=2, return_min=0, threshold=1, assume_independent=True).exists()
    assert "two copies" in capsys.readouterr().err
    Path("copies").unlink()
    assert "two copies" in read_json(trained(script, "Lottery", code=3) / "certificate.json")["withheld"]


@pytest.mark.slow
def test_episodes_that_ignore_their_seed_are_said_to_be_one_scenario():
    certificate = read_json(trained(PB_SAC[0], "SameSeed") / "certificate.json")
    assert "one scenario" in certificate["statement"]


@pytest.mark.slow
@each(SCRIPTS)
def test_it_is_one_in_training_too(script, capsys):
    trained(script, "Leaves", code=1, total_timesteps=400, num_envs=1)
    assert "called exit()" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("floor", "cause"),
    [(dict(return_min=0), "episode that ended at step 12 returned -47"), (dict(reward_min=-20), "a step paid -50")],
)
@each(PB_SAC)
def test_a_floor_that_training_broke_withholds_the_bound(script, floor, cause, monkeypatch):
    monkeypatch.setattr(habit_envs.Unlucky, "unlucky", seed_for(1, "train", 2), raising=False)
    certificate = read_json(trained(script, "Unlucky", code=3, threshold=-30, **floor) / "certificate.json")
    assert cause in certificate["statement"] and (certificate["lower_bound"], certificate["verdict"]) == (
        None,
        "NOT SHOWN",
    )


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "code"), [(1_001, 3), (1_000, 0)])
def test_nor_do_they_at_the_end_of_training_or_from_the_saved_policy(run, steps, code):
    limits = dict(return_min=-1_300, threshold=-1_300, cert_episodes=1, one_scenario=True)
    folder = trained(PB_SAC[1], "Endless", code, env_kwargs={"steps": steps}, total_timesteps=10, **limits)
    assert read_json(folder / "certificate.json")["mean_return"] == -1_000
    run(
        "policy",
        folder,
        *certified("Endless", episodes=1)[2:],
        "--return-min",
        -1_300,
        "--threshold",
        -1_300,
        "--one-scenario",
        code=code,
    )


@pytest.mark.slow
@pytest.mark.parametrize("env", ["MaskMethod", "MaskShown"])
@each(SCRIPTS[1:])
def test_a_mask_from_a_method_or_the_observation_is_obeyed(run, script, env):
    folder = trained(script, env, total_timesteps=200, policy_lr=0.1, learning_rate=0.1)
    assert set(column(folder, "charts/episodic_return")) == {0}
    assert run("policy", folder, *certified(env, episodes=5)[2:])["mean_return"] == 0


def test_a_policy_that_needs_the_methods_mask_does_not_act_without_it():
    policy = certify.load_policy(trained("dqn_baseline", "MaskMethod"))
    assert policy([0.5], {"action_mask": [0, 1]}) == 1
    with pytest.raises(Exception, match=r"env.action_masks\(\)"):
        policy([0.5], {})


@pytest.mark.slow
@each(PB_SAC)
@pytest.mark.parametrize("longer", [{}, {"total_timesteps": 200}])
def test_a_replaced_policy_does_not_get_the_old_certificate(script, longer, tmp_path, capsys):
    other = trained(script, "Side", seed=2).rename("other")
    folder = trained(script, "Side")
    (folder / "policy.pt").write_bytes((other / "policy.pt").read_bytes())
    before = snapshot(folder)
    assert call(script, resume="run", **longer) == 2 and "hash differs" in capsys.readouterr().err
    assert snapshot(folder) == before


@pytest.mark.slow
@each(["dqn_baseline", "pb_sac_discrete"])
def test_a_certificate_in_the_run_folder_is_set_aside_with_its_policy(run, script, capfd):
    folder = trained(script, "Side")
    certificate = run("policy", folder, *certified()[2:], "--out", folder / "mine.json")
    assert call(script, resume="run") == 0 and (folder / "mine.json").exists()
    assert call(script, resume="run", total_timesteps=200) == 0 and "mine-120.json" in capfd.readouterr().out
    assert not (folder / "mine.json").exists() and read_json(folder / "mine-120.json") == certificate
    assert hashlib.sha256((folder / "policy-120.pt").read_bytes()).hexdigest() == certificate["policy_sha256"]


@pytest.mark.parametrize("name", ["checkpoint.pt", "replay/*.pt", "policy.pt"])
def test_damage_inside_a_file_is_noticed(run, name):
    folder = trained("dqn_baseline", "Side")
    path = max(folder.glob(name), key=lambda path: path.stat().st_size)
    content = load(path)
    tensor = content["parts"]["agent"]["state_dict"]["policy.net.2.weight"] if "parts" in content else None
    tensor = content["weights"]["2.weight"] if "weights" in content else content.get("rows", tensor)
    inside = tensor.numpy().tobytes()[-40:]
    path.write_bytes(path.read_bytes().replace(inside, bytes(40), 1))
    if name == "policy.pt":
        assert "damaged" in run.refusal("policy", folder)
    else:
        assert call("dqn_baseline", resume="run", total_timesteps=200) == 2


@pytest.mark.slow
@each(PB_SAC)
def test_clipping_gives_a_verdict_with_no_floor(script):
    limits = dict(clip_below=-1.5, cert_episodes=200, threshold=-1.49)
    certificate = read_json(trained(script, "Coins", total_timesteps=10, **limits) / "certificate.json")
    below = certificate["below_clip"]
    assert (certificate["floor_source"], certificate["verdict"], certificate["assumptions"]) == ("clipped", "PASS", [])
    assert certificate["mean_return"] < -1.5 < certificate["lower_bound"] < -1.5 + 1.5 * (1 - below["episodes"] / 200)
    assert below["episodes"] / 200 < below["upper_bound"] < below["episodes"] / 200 + 0.07
    assert "clipped as max(return, -1.5)" in certificate["statement"]


@pytest.mark.parametrize(
    ("changes", "cause"), [(dict(threshold=1), "above --clip-below"), (dict(return_min=0), "not both")]
)
def test_a_clip_that_would_pass_any_policy_or_compete_with_a_floor_is_refused(changes, cause, capsys):
    trained(PB_SAC[0], "Side", code=2, clip_below=1, **changes)
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_certificate_holds_its_warnings_and_its_origin(run):
    final = read_json(trained(PB_SAC[1], "Side") / "certificate.json")
    again = run("policy", "run", *certified("Rewrapped")[2:], "--allow-changed-rewards")
    assert "ClipReward" in again["warnings"][0] and "ClipReward" in again["wrappers"]
    for certificate in final, again:
        assert certificate["date"] > "2025" and "torch" in json.dumps(certificate["versions"])
        assert (certificate["global_step"], certificate["from_env_fn"]) == (120, False)
