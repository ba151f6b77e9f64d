"""`certify.py export`, and the file that it writes."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from certify_helpers import FIXTURES, run_fixture  # noqa: F401
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import ROOT, SCRIPTS, load, train
from signoff_world import exit_code
from torch import nn

import certify
from pb_certify import export
from pb_certify.export import comparison
from pb_certify.export import graph as onnx_graph
from pb_certify.policies import networks
from pb_certify.policies.spaces import flatten

RUNS = ROOT / "tests" / "fixtures" / "format1"
ALONE = """
import sys

class OnlyTheRuntime:
    def find_spec(self, name, *rest):
        if name.partition(".")[0] not in {"numpy", "onnxruntime", *sys.stdlib_module_names}:
            raise ImportError(name)

sys.meta_path.insert(0, OnlyTheRuntime())
import numpy, onnxruntime
for name in sys.argv[1:]:
    numpy.save(name, onnxruntime.InferenceSession(f"{name}.onnx").run(None, dict(numpy.load(f"{name}.npz")))[0])
"""


def exported(source, *words):
    assert exit_code(export, source, "--out", "policy.onnx", *words) == 0
    return "policy.onnx"


def inputs_of(path):
    return [value.name for value in onnxruntime.InferenceSession(path).get_inputs()]


@pytest.fixture(autouse=True)
def fewer_comparisons(monkeypatch):
    monkeypatch.setattr(comparison, "SAMPLES", 50)
    monkeypatch.setattr(comparison, "PLAYED_STEPS", 50)


@pytest.mark.slow
def test_each_scripts_file_acts_as_its_policy_with_only_onnxruntime_and_numpy():
    wanted = {script: [] for script in SCRIPTS}
    for script in SCRIPTS:
        saved, policy = load(RUNS / script / "policy.pt"), certify.load_policy(RUNS / script)
        env, inputs = gym.make(saved["env_id"], **saved["env_kwargs"]), {"obs": [], "mask": []}
        Path(exported(RUNS / script, "--env-id", saved["env_id"])).rename(f"{script}.onnx")
        for seed in range(50):
            obs, info = env.reset(seed=seed)
            inputs["obs"].append([obs] if isinstance(obs, int) else np.float32(obs).ravel())
            inputs["mask"].append(np.bool_(info.get("action_mask")))
            wanted[script].append(policy(obs, info))
        np.savez(script, **{name: inputs[name] for name in ["obs", "mask"][: 1 + ("action_mask" in info)]})
    subprocess.run([sys.executable, "-I", "-c", ALONE, *SCRIPTS], check=True)
    for script in SCRIPTS:
        np.testing.assert_allclose(np.load(f"{script}.npy"), wanted[script], rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "seen", [Discrete(5, start=-2), Dict(a=MultiDiscrete([2, 3]), b=MultiBinary(2), c=Box(-99, 99))]
)
@pytest.mark.parametrize("kind", ["tanh", "clip", "Discrete", "MultiDiscrete"])
def test_every_kind_of_layer_and_space_is_exported(seen, kind):
    torch.manual_seed(0)
    size = gym.spaces.flatdim(seen)
    net = nn.Sequential(
        networks.Normalize(size), nn.Linear(size, 9), nn.ReLU(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9)
    )
    net.requires_grad_(False)[0].var, net[0].mean = torch.var_mean(0.3 * torch.randn(9, size), 0)
    net[-1].weight *= 9
    if kind in ("tanh", "clip"):
        space = Box(np.array([[0.7, -5], [0, 1]]), np.array([[1.9, 20], [1e4, 2]]), dtype=float)
        policy = networks.ContinuousPolicy(net, seen, space, kind)
    elif kind == "Discrete":
        policy = networks.DiscretePolicy(net, seen, space := Discrete(9, start=3), True)
    else:
        space = MultiDiscrete([[2, 3], [2, 2]], start=[[1, -1], [0, 5]])
        policy = networks.MultiDiscretePolicy(net, seen, space, True)
    model = onnx_graph.policy_model(policy, "required" if policy.action_mask else "none")
    session, _ = onnxruntime.InferenceSession(model.SerializeToString()), (seen.seed(0), space.seed(0))
    for _ in range(40):
        obs, info = seen.sample(), {}
        feed = {"obs": np.array([[obs] if isinstance(seen, Discrete) else flatten(seen, obs)])}
        if policy.action_mask:
            info["action_mask"] = sum(gym.spaces.flatten(space, space.sample()) for _ in range(2)) > 0
            feed["mask"] = info["action_mask"][None]
        (action,) = session.run(None, feed)[0]
        rounding = 1e-5 * (space.high - space.low) if isinstance(space, Box) else 0
        assert action in space and (abs(action - policy(obs, info)) <= rounding).all()
    if isinstance(seen, Discrete):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, feed | {"obs": np.array([[-3]])})


@pytest.mark.parametrize("script, part", [("sac_baseline", "add_box_action"), ("dqn_baseline", "add_choice")])
def test_a_graph_that_acts_otherwise_is_not_written(script, part, monkeypatch, capfd):
    right = getattr(onnx_graph, part)
    monkeypatch.setattr(onnx_graph, part, lambda node, outputs, rest: right(node, node("Neg", outputs), rest))
    assert exit_code(export, RUNS / script, "--out", "policy.onnx") == 1
    assert "nothing was written" in capfd.readouterr().err and not list(Path().iterdir())


@pytest.mark.slow
def test_the_mask_is_an_input_only_where_the_environment_may_give_one(tmp_path, capfd):
    assert inputs_of(exported(train("dqn_baseline", tmp_path / "run", env_id="CartPole-v1"))) == ["obs"]
    assert [value.name for value in onnx.load("policy.onnx").graph.input] == ["obs"]
    Path("policy.onnx").unlink()
    session = onnxruntime.InferenceSession(exported(RUNS / "dqn_baseline"))  # its environment is in a module
    assert "The mask may be left out" in capfd.readouterr().out
    assert [value.name for value in session.get_overridable_initializers()] == ["mask"]


def test_bad_input_leaves_nothing(capfd):
    Path("old.onnx").write_text("kept")
    run = RUNS / "sac_baseline"
    for source, out, words in [
        (run, "old.onnx", "exists"),
        (run, "policy.pt", "ends in .onnx"),
        (run, "no/new.onnx", "can't write"),
        ("nowhere", "new.onnx", "does not exist"),
        (FIXTURES / "policy.pt", "new.onnx", "at random"),
    ]:
        assert exit_code(export, source, "--out", out) == 2 and words in capfd.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("script, known", [("sac_baseline", True), ("dqn_baseline", True), ("dqn_baseline", False)])
def test_the_file_itself_is_certified_and_its_hash_recorded(script, known, run):
    env = ["--env-id", load(RUNS / script / "policy.pt")["env_id"]]
    path, words = exported(RUNS / script, *env * known), [*env, "--episodes", 30, "--workers", 0]
    ours, theirs = run("policy", RUNS / script, *words), run("policy", path, *words)
    assert theirs["mean_return"] == pytest.approx(ours["mean_return"], rel=1e-5)
    assert theirs["policy_sha256"] == hashlib.sha256(Path(path).read_bytes()).hexdigest()
    assert theirs["exported_from"] == ours["policy_sha256"]
    assert "imports a module" in run.refusal("policy", path)


def test_a_file_of_a_later_format_is_refused(run):
    model = onnx.load(exported(RUNS / "sac_baseline"))
    model.metadata_props[0].value = json.dumps(json.loads(model.metadata_props[0].value) | {"format": 99})
    onnx.save(model, "policy.onnx")
    assert "newer release" in run.refusal("policy", "policy.onnx")
