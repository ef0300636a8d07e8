"""`--precision fp8`. On a CPU, torchao emulates the products."""

import dataclasses
import types

import families
import pytest
import torch
from families import config_for, load_ours, load_theirs, their_loss, through_a_kill
from runs import needs_gpu

from viceroy._base.usage import UsageError
from viceroy.train.data import prepare
from viceroy.train.models import fp8
from viceroy.train.models.passes import next_token_loss

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("alone")]
alone = families.alone
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
}


@pytest.mark.parametrize(
    ("name", "hip", "card", "able"),
    [
        ("NVIDIA A100", None, {"major": 8, "minor": 0}, False),
        ("NVIDIA L40S", None, {"major": 8, "minor": 9}, True),
        ("AMD Instinct MI250X", "6.4", {"major": 9, "minor": 0, "gcnArchName": "gfx90a:xnack-"}, False),
        ("AMD Instinct MI300X", "6.4", {"major": 9, "minor": 4, "gcnArchName": "gfx942:xnack-"}, True),
    ],
)
def test_a_card_without_it_is_refused_by_name(monkeypatch, name, hip, card, able):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(name=name, **card)
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    if able:
        return fp8.check_card(torch.device("cuda"))
    with pytest.raises(UsageError, match=f"and this is {name}; use --precision bf16"):
        fp8.check_card(torch.device("cuda"))


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("qwen3", 4)])
def test_only_the_wide_layers_of_the_blocks_use_it(family, lora, tmp_path, monkeypatch):
    from torchao.float8 import Float8LinearConfig

    monkeypatch.setattr(Float8LinearConfig, "from_recipe_name", lambda _: Float8LinearConfig(emulate=True))
    source = families.save(tmp_path / "source", family, **WIDE, rope_parameters=None)
    config = config_for(source, precision="fp8", lora=lora)
    assert config.compile
    model, samples = load_ours(dataclasses.replace(config, compile=False)), prepare(config).batch(0, 1)
    converted = [name for name, each in model.module.named_modules() if type(each).__name__ == "Float8Linear"]
    assert len(converted) == 10  # The keys and values are too narrow.
    assert model.module.state_dict().keys() == load_ours(families.on_a_cpu(config)).module.state_dict().keys()
    with torch.autocast("cpu", torch.bfloat16):
        loss = next_token_loss(model.network, samples)
    assert loss.item() == pytest.approx(their_loss(load_theirs(source), samples).item(), abs=0.1)
    with pytest.raises(UsageError, match="this model has none"):
        load_ours(config_for(families.save(tmp_path / "narrow", family), precision="fp8"))


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("lora", [pytest.param(each, marks=needs_gpu) for each in (0, 4)])
def test_it_trains_sharded_and_through_a_kill(lora, train, tmp_path):
    source = families.save(tmp_path / "source", "qwen3", torch.bfloat16, **WIDE)
    flags = ["--precision", "fp8", "--device", "gpu", "--procs-per-replica", 2, "--lora", lora]
    run = through_a_kill(train, tmp_path, source, *flags, steps=30, patience=800)
    first = their_loss(load_theirs(source), prepare(run.config).batch(0, 4)).item()
    assert run.all("commit")[0]["loss"] == pytest.approx(first, abs=0.1)
    assert run.all("evaluated")[0]["loss"] < first - 1
    assert "unforked" not in run.output or torch.version.hip
