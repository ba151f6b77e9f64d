"""What a result says of how a policy was joined to its environment."""

import os
import subprocess
import sys

import pytest
import torch
from certify_helpers import FIXTURES, run_fixture  # noqa: F401
from helpers import load
from odd_worlds import graph

import certify

FEW = "--episodes", 30, "--workers", 0
FIRST = "(float[N, 2] x) => (float[N, 1] y) <int64[1] i = {0}> { y = Gather<axis = 1>(x, i) }"


def test_the_order_of_a_dicts_parts_is_named_and_can_be_given(run):
    words = "policy", graph(FIRST), "--env-id", "odd_worlds:Panel-v0", *FEW
    usual, given = run(*words), run(*words, "--onnx-keys", "timer", "door.gap")
    assert usual["onnx_keys"] == ["door.gap", "timer"] and "order door.gap, timer" in usual["statement"]
    assert given["onnx_keys"] == ["timer", "door.gap"] and "order timer, door.gap" in given["statement"]
    assert usual["mean_return"] < 0.4 and given["mean_return"] == 4
    assert "each part of the observation once" in run.refusal(*words, "--onnx-keys", "timer")


def test_unit_actions_fill_the_box_and_are_never_clipped(run):
    def words(value):
        body = f"<float c = {{{value}}}, float z = {{0}}> {{ s = Mul(x, z)\n y = Add(s, c) }}"
        path = graph(f"(float[N, 1] x) => (float[N, 1] y) {body}")
        return "policy", path, "--env-id", "odd_worlds:Burner-v0", *FEW, "--onnx-actions", "unit"

    assert [run(*words(value))["mean_return"] for value in (-1, 0.5, 1)] == [0, 12, 16]
    assert "not an action" in run.refusal(*words(1.1))
    assert "another library's" in run.refusal("policy", "odd_worlds:off", *words(0)[2:])


@pytest.mark.slow
def test_a_policy_that_defers_needs_the_logging_action_and_a_simulator_tests_its_table_alone(run):
    torch.save(load(FIXTURES / "policy.pt") | {"defers": True}, "policy.pt")
    with pytest.raises(ValueError, match="logging_action"):
        certify.load_policy("policy.pt")(0, {})
    assert "its table alone" in run("policy", "policy.pt", "--env-id", "Sepsis/ICU-Sepsis-v2", *FEW)["statement"]


WATCH_THE_IMPORT = """
import os, sys

class Watch:
    def find_spec(self, name, *rest):
        if name == "onnxruntime":
            print("telemetry off:", os.environ.get("ORT_DISABLE_TELEMETRY"), file=sys.stderr, flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watch())
import certify, pb_certify.export, pb_certify.signoff
certify.main(certify.Args("policy", "other.onnx"))
"""


@pytest.mark.slow
def test_telemetry_is_off_before_onnxruntime_is_imported():
    graph(FIRST)
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    env["PYTHONPATH"] = os.path.dirname(certify.__file__)
    done = subprocess.run([sys.executable, "-c", WATCH_THE_IMPORT], env=env, capture_output=True, text=True)
    assert "telemetry off: 1" in done.stderr
