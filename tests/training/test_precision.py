"""Which library multiplies the matrices, and that the products stay float32."""

import importlib

import pytest
import torch
from helpers import PB_SAC, each, train

import sac_baseline

MATMUL = torch.backends.mkldnn.matmul
LARGE = dict(batch_size=256, hidden_size=128)


@each([*PB_SAC, "sac_baseline"])
@pytest.mark.parametrize(
    ("avx512_bf16", "amx", "sizes", "expected"),
    [
        (True, False, LARGE, "bf16"),
        (True, True, LARGE, "none"),
        (False, False, LARGE, "none"),
        (True, False, LARGE | dict(batch_size=128), "none"),
        (True, False, LARGE | dict(hidden_size=64), "none"),
    ],
)
def test_updates_ask_for_onednn_where_it_gains_and_acting_never_does(
    script, avx512_bf16, amx, sizes, expected, tmp_path, monkeypatch
):
    module, seen = importlib.import_module(script), set()
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)

    def watch(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.add((name, MATMUL.fp32_precision)) or method(*given))

    watch(module.SAC, "critic_loss")
    watch(module.Tally, "add")  # at every step, in training and in tests
    train(script, tmp_path, total_timesteps=110, **sizes)
    assert seen == {("critic_loss", expected), ("add", "none")}


def test_this_processors_fast_products_have_all_the_digits_of_float32():
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with sac_baseline.fast_products(sac_baseline.Args(**LARGE)):
        product = a @ b
    assert (product - a.double() @ b.double()).abs().max() < 1e-3  # bfloat16 is off by 0.1
