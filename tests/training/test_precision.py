"""Where the critics multiply in bfloat16, and that nothing else does."""

import json

import pytest
import torch
from helpers import BOX, call, each, resumed_run, set_up, settings, train


@pytest.fixture
def processor(monkeypatch):
    """Sets what the scripts are told of the processor. One that lacks the instructions emulates them."""

    def pretend(avx512_bf16=True, amx=False):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)

    pretend()
    return pretend


@each(BOX)
@pytest.mark.parametrize(
    ("features", "given", "expected"),
    [
        ({}, {}, True),
        ({}, dict(bfloat16=False), False),
        ({}, dict(n_atoms=0), False),
        ({}, dict(batch_size=128), False),
        ({}, dict(hidden_size=64), False),
        ({}, dict(preset="cleanrl"), False),
        ({}, dict(device="meta"), False),
        (dict(avx512_bf16=False), {}, False),
        (dict(amx=True), {}, False),
        (dict(amx=True), dict(bfloat16=True), True),
    ],
)
def test_bfloat16_is_chosen_by_the_processors_features(script, features, given, expected, processor):
    processor(**features)
    assert set_up(script, env_id="toy_envs:Reach-v0", cuda=False, **given)[0].bfloat16 is expected


@each(BOX)
@pytest.mark.parametrize(("able", "n_atoms"), [(False, 51), (True, 0)])
def test_bfloat16_is_refused_where_it_would_be_slow_or_coarse(script, able, n_atoms, processor, tmp_path, capsys):
    processor(able)
    assert call(script, **settings(script, preset="fast", n_atoms=n_atoms, bfloat16=True, run_dir=str(tmp_path))) == 2
    assert "--bfloat16 is for critics with --n-atoms" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.slow
@each(BOX)
@pytest.mark.parametrize("norm", [{}, dict(layer_norm=True)])
def test_a_run_records_its_precision_and_keeps_it_for_the_critics_alone(script, norm, processor, tmp_path):
    train(script, tmp_path, preset="fast", total_timesteps=110, batch_size=256, hidden_size=128, **norm)
    assert json.loads((tmp_path / "config.json").read_text())["bfloat16"] is True
    obs, action, logits, actions = torch.randn(64, 2), torch.rand(64, 2), [], []
    for able in True, False:
        processor(able, amx=True)  # where a new run would do without
        agent = resumed_run(script, tmp_path).agent
        assert agent.args.bfloat16 is able
        logits.append(agent.critics(obs, action))
        actions.append(agent.policy(obs))
    assert logits[0].dtype == torch.float32 and 1e-4 < (logits[0] - logits[1]).abs().max() < 0.05
    assert torch.equal(*actions)
