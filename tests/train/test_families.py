"""Models of `transformers`, against a plain loop that takes each conversation by itself."""

import dataclasses
import json
import shutil

import families
import pytest
import torch
import transformers
from families import (
    FAMILIES,
    config_for,
    export,
    load_ours,
    load_theirs,
    stored_in,
    their_loss,
    through_a_kill,
    train_plainly,
)
from runs import DEVICES, needs_gpu, rows_of
from torch.testing import assert_close

from viceroy._base.usage import UsageError
from viceroy.train.data import Samples, prepare
from viceroy.train.evaluator import held_out_samples
from viceroy.train.models import loss
from viceroy.train.models.passes import next_token_loss
from viceroy.train.settings import make_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("alone")]
heavy, alone = pytest.mark.heavy, families.alone
TEXT = Samples.of_tokens(torch.randint(259, (2, 33), generator=torch.Generator().manual_seed(0)))


def gradients(module):
    return {name: each.grad.cpu() for name, each in module.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_as_in_a_plain_loop_and_is_stored_as_its_source_was(family, tmp_path):
    source = families.save(tmp_path / "source", family)
    config = config_for(source, steps=2, recompute=True, export={"shard_gb": 5e-5})
    assert {name for name in families.ALL if getattr(config.architecture, name)} == FAMILIES[family][1]
    assert make_config(**json.loads(json.dumps(config.as_dict()))) == config
    corpus, ours, theirs = prepare(config), load_ours(config), load_theirs(source)
    most_in_a_row = int((corpus.batch(0, 8).positions == 0).sum(1).max())
    assert (most_in_a_row > 2) == config.pack == config.architecture.packs
    assert config.architecture.parameters == theirs.num_parameters()

    expected = train_plainly(theirs, config, corpus)
    assert train_plainly(ours.network, config, corpus, next_token_loss) == pytest.approx(expected, abs=1e-5)
    back = load_theirs(export(ours, tmp_path / "back"))
    assert_close(back.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)
    assert stored_in(tmp_path / "back").keys() == stored_in(source).keys()
    assert len(list((tmp_path / "back").glob("*.safetensors"))) > 1

    # A restarted replica gets the `state_dict` and no more, and must have the rotary frequencies too.
    shutil.rmtree(source)
    healed = load_ours(config, blank=True)
    healed.module.load_state_dict(ours.module.state_dict())
    plain = theirs(input_ids=rows_of(TEXT), labels=rows_of(TEXT), use_cache=False)
    assert next_token_loss(healed.network, TEXT).item() == pytest.approx(plain.loss.item(), abs=1e-4)
    assert_close(healed.network(TEXT.inputs)[:, -1], plain.logits[:, -2], atol=1e-3, rtol=0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=heavy)])
def test_the_loss_that_balances_experts_is_in_the_gradient_and_not_in_the_log(compiled, tmp_path):
    source = families.save(tmp_path / "source", "mixtral")
    ours, theirs = (
        load_ours(config_for(source, router_loss=1, recompute=True, compile=compiled)),
        load_theirs(source),
    )
    (logged := next_token_loss(ours.network, TEXT)).backward()
    targets = TEXT.targets.contiguous()
    output = theirs(input_ids=TEXT.inputs, labels=targets, shift_labels=targets, output_router_logits=True)
    output.loss.backward()
    assert logged.item() == pytest.approx((output.loss - 0.5 * output.aux_loss).item(), abs=1e-5)
    assert_close(gradients(ours.module), gradients(theirs), atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    "family",
    ["qwen3", "mixtral", *(pytest.param(each, marks=heavy) for each in ("mistral", "gemma2", "gpt2", "own"))],
)
def test_the_kernels_for_bf16_give_the_same_gradient(family, device, tmp_path):
    changes = {"own": {"rope_parameters": None}, "mixtral": {"num_local_experts": 2}}.get(family, {})
    source = families.save(tmp_path / "source", "llama" if family == "own" else family, **changes)
    config = config_for(source, precision="bf16")
    assert config.uses_transformers == (family != "own")
    ours, theirs, samples = (
        load_ours(config, device=device),
        load_theirs(source),
        prepare(config).batch(0, 4),
    )
    with torch.autocast(device, torch.bfloat16):
        found = next_token_loss(ours.network, samples)
    found.backward()
    (expected := their_loss(theirs, samples)).backward()
    assert found.item() == pytest.approx(expected.item(), abs=0.02)
    mine, wanted = gradients(ours.module), gradients(theirs)
    error, size = (
        torch.cat([each.flatten() for each in side]).norm()
        for side in ([mine[n] - g for n, g in wanted.items()], wanted.values())
    )
    assert error < 0.05 * size
    if family == "qwen3":
        assert sum(hasattr(module, "fused_eps") for module in ours.module.modules()) == 12


def test_the_loss_in_pieces_is_the_cross_entropy(monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_ON_CPU", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 50, 8), (11, 8), (11,))]
    targets = torch.randint(11, (3, 50)).where(torch.rand(3, 50) < 0.7, -100)
    expected = torch.nn.functional.cross_entropy(torch.nn.functional.linear(*inputs).transpose(1, 2), targets)
    for softmax in (loss._softmax, loss._softmax_to_fuse):
        (head := loss.HeadLoss())._softmax = softmax
        assert_close(found := head(*inputs, targets, None), expected)
        assert_close(
            *(torch.autograd.grad(3 * each, inputs, retain_graph=True) for each in (found, expected))
        )


@pytest.mark.parametrize("family", ["gpt2", "mixtral", pytest.param("mamba", marks=heavy)])
def test_a_folder_with_only_a_config_starts_from_the_models_own_random_weights(family, tmp_path):
    families.settings_of(family).save_pretrained(tmp_path / "source")
    config = config_for(tmp_path / "source")
    assert (config.tokenizer, config.optimizer.lr, config.is_fine_tuning) == ("bytes", 3e-3, False)
    first, again, other = (
        load_ours(dataclasses.replace(config, seed=n)).module.state_dict() for n in (1, 1, 2)
    )
    assert_close(first, again, atol=0, rtol=0)
    for name, theirs in (
        transformers.AutoModelForCausalLM.from_config(families.settings_of(family)).state_dict().items()
    ):
        assert first[name].square().mean().item() == pytest.approx(theirs.square().mean().item(), rel=0.4), (
            name
        )
        assert not torch.equal(first[name], other[name]) or torch.equal(first[name], theirs)
    assert len({each.sum().item() for each in first.values() if each.dim() > 1}) > 4


def test_the_export_has_the_sources_types_and_replaces_an_earlier_one(tmp_path):
    source = families.save(tmp_path / "source", "qwen3", torch.bfloat16)
    stored = {name: each.float() if "q_norm" in name else each for name, each in stored_in(source).items()}
    for path in source.glob("model*"):
        path.unlink()
    torch.save(stored, source / "pytorch_model.bin")
    for shard_gb, files in [(2e-5, 5), (3e-5, 4), (5, 1), (3e-5, 4)]:
        back = export(load_ours(config_for(source, export={"shard_gb": shard_gb})), tmp_path / "back")
        assert len(list(back.glob("model*"))) == files
        assert_close(stored_in(back), stored, atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(back).dtype == torch.bfloat16


def test_an_output_layer_that_differs_from_the_embedding_is_not_tied(tmp_path):
    source = families.save(tmp_path / "source", "qwen3", tie_word_embeddings=False)
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    back = export(load_ours(config_for(source)), tmp_path / "back")
    assert_close(load_theirs(back).state_dict(), stored_in(source), atol=0, rtol=0)


def test_a_model_that_cannot_be_trained_so_is_refused_with_the_cause(tmp_path):
    source = families.save(tmp_path / "source", "gpt2")
    good = json.loads((source / "config.json").read_text())
    for change, settings, cause in [
        ({"n_layer": 4}, {}, "lack transformer.h.3"),
        ({"n_positions": 99}, {}, r"wpe.weight is \[128, 32\], and config.json makes it \[99, 32\]"),
        ({"n_head": 5}, {}, "cannot build .* divisible"),
        ({}, {"seq_len": 129}, "128 tokens at most"),
        ({}, {"tensor_parallel": 2, "procs_per_replica": 2}, "--tensor-parallel needs a Llama"),
        ({}, {"shape": {"layers": 1}}, r"\[shape\] cannot be set"),
    ]:
        (source / "config.json").write_text(json.dumps(good | change))
        with pytest.raises(UsageError, match=cause):
            config_for(source, **settings)
    (shard := min(source.glob("*.safetensors"))).write_bytes(shard.read_bytes()[:999])
    with pytest.raises(UsageError, match=f"Cannot read .*{shard.name}"):
        config_for(source)
    (source / "model.safetensors.index.json").unlink()
    with pytest.raises(UsageError, match=f"has no model.safetensors or pytorch_model.bin, only {shard.name}"):
        config_for(source)

    families.settings_of("mamba").save_pretrained(tmp_path / "mamba")
    with pytest.raises(UsageError, match="lets packed samples see each other"):
        config_for(tmp_path / "mamba", pack=True)
    transformers.BertConfig(**families.SIZES, vocab_size=259).save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="attend to later ones"):
        config_for(tmp_path / "bert")


OWN_CODE = """
import os, torch, transformers
from torch import nn
open(os.environ["RAN"], "w").close()

class Settings(transformers.PreTrainedConfig):
    model_type = "switch_of_my_own"

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(20))

    def forward(self, x, tokens):
        out = x.clone()
        for number in (tokens % 20).unique():
            out[tokens % 20 == number] += self.experts[number](x[tokens % 20 == number]).tanh()
        return out

class Switch(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = nn.Embedding(259, 8), nn.Linear(8, 259)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.register_buffer("scale", torch.tensor(30.0), persistent=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, **options):
        x = self.table(input_ids) * self.scale
        for block in self.blocks:
            x = block(x, input_ids)
        return transformers.modeling_outputs.CausalLMOutput(logits=self.head(x))
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A model whose experts are modules, of which each rank's tokens choose others."""
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (source := tmp_path / "source").mkdir()
    (source / "mine.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "mine.Settings", "AutoModelForCausalLM": "mine.Switch"}
    settings = {"model_type": "switch_of_my_own", "vocab_size": 259, "auto_map": classes}
    (source / "config.json").write_text(json.dumps(settings))
    return source


def test_a_models_own_code_is_not_run_unasked(own_code, tmp_path):
    with pytest.raises(UsageError, match="give --trust-remote-code"):
        config_for(own_code)
    settings = json.loads((own_code / "config.json").read_text())
    native = families.settings_of("qwen3").to_dict() | {"auto_map": settings["auto_map"]}
    (own_code / "config.json").write_text(json.dumps(native))
    assert type(load_ours(config_for(own_code)).module) is transformers.Qwen3ForCausalLM
    assert not (tmp_path / "ran").exists()


@heavy
def test_a_models_own_code_runs_on_request_at_each_launch_and_goes_with_the_export(own_code, train, tmp_path):
    flags = ["--model", own_code, "--data", families.write_chats(tmp_path / "chats.jsonl"), "--seq-len", 32]
    run = train(*flags, "--trust-remote-code", "--replicas", 1, "--procs-per-replica", 2, "--global-batch", 2,
                "--steps", 30, "--lr", 0.03)  # fmt: skip
    run.finish()
    assert not run.all("failure")
    assert run.all("evaluated")[0]["loss"] < 2
    assert (run.out / "model/mine.py").read_text() == OWN_CODE
    assert "auto_map" in json.loads((run.out / "model/config.json").read_text())
    (tmp_path / "ran").unlink()
    (again := train("--resume", "--steps", 31, earlier=run)).finish(2)
    assert "give --trust-remote-code" in again.output
    assert not (tmp_path / "ran").exists()


def check_against_transformers(run, source, tolerance=2e-5):
    config, theirs = run.config, load_theirs(source)
    expected = train_plainly(theirs, config, corpus := prepare(config))
    assert [commit["loss"] for commit in run.all("commit")] == pytest.approx(expected, abs=10 * tolerance)
    assert_close(load_theirs(run.out / "model").state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)
    held_out = their_loss(theirs, held_out_samples(config, corpus)).item()
    assert run.all("evaluated")[-1]["loss"] == pytest.approx(held_out, abs=10 * tolerance)


@heavy
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_so_when_sharded_and_through_a_kill(family, train, tmp_path):
    source = families.save(tmp_path / "source", family)
    flags = ["--procs-per-replica", 2, "--recompute", "--set", "export.shard_gb=5e-5"]
    run = through_a_kill(train, tmp_path, source, *flags)
    check_against_transformers(run, source)
    assert run.all("run_finished")[0]["model"].endswith("model/model.safetensors.index.json")
    assert ("each row holds one" in run.output) == ("packs" not in FAMILIES[family][1])


def test_our_own_llama_keeps_conversations_apart(tmp_path):
    source = families.save(tmp_path / "source", "llama", torch.bfloat16, rope_parameters=None)
    config = config_for(source, steps=2)
    corpus, ours, theirs = prepare(config), load_ours(config), load_theirs(source)
    assert not config.uses_transformers
    expected = train_plainly(theirs, config, corpus)
    assert train_plainly(ours.network, config, corpus, next_token_loss) == pytest.approx(expected, abs=1e-5)
    assert_close(ours.module.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)
    assert_close(
        stored_in(export(ours, tmp_path / "back")), ours.module.bfloat16().state_dict(), atol=0, rtol=0
    )


@heavy
def test_our_own_llama_does_so_under_tensor_parallelism(train, tmp_path):
    source = families.save(tmp_path / "source", "llama", rope_parameters=None)
    run = through_a_kill(train, tmp_path, source, "--procs-per-replica", 2, "--tensor-parallel", 2)
    check_against_transformers(run, source)


@heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_it_trains_so_when_compiled_and_a_restart_compiles_nothing(
    family, device, train, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    source = families.save(tmp_path / "source", family)
    flags = ["--compile", "--recompute", "--device", device, "--precision", "fp32"]
    run = through_a_kill(train, tmp_path, source, *flags, patience=800)
    check_against_transformers(run, source, 1e-4)
    assert any((tmp_path / "kernels/fxgraph").iterdir())
    assert not run.all("suspended")


@heavy
def test_an_exact_run_with_dropout_ends_with_the_same_bits_after_a_kill_and_a_resume(train, tmp_path):
    source = families.save(tmp_path / "source", "gpt2", resid_pdrop=0.2, attn_pdrop=0.2)
    rate = ["--set", "schedule.decay=none", "--warmup", 0, "--exact"]
    first = through_a_kill(train, tmp_path, source, *rate, steps=6)
    common = ["--data", tmp_path / "chats.jsonl", "--seq-len", 64, "--micro-batch", 2, "--global-batch", 4]
    (
        calm := train(
            "--model", source, *common, *rate, "--replicas", 1, "--steps", 9, out="calm", toml=families.TOML
        )
    ).finish()
    without_dropout = their_loss(load_theirs(source), prepare(calm.config).batch(0, 4)).item()
    assert abs(calm.all("commit")[0]["loss"] - without_dropout) > 1e-3
    shutil.rmtree(source)
    train("--resume", "--steps", 9, earlier=first).finish()
    assert_close(first.weights(), calm.weights(), atol=0, rtol=0)


@heavy
def test_diloco_trains_a_model_with_experts_and_evaluates_it_on_the_way(train, tmp_path):
    families.settings_of("qwen2_moe").save_pretrained(tmp_path / "source")
    flags = ["--sync", "diloco", "--sync-every", 2, "--eval-every", 20, "--procs-per-replica", 2]
    run = through_a_kill(train, tmp_path, tmp_path / "source", *flags, "--set", "router_loss=1", steps=160)
    assert "starts from random ones" in run.output
    assert not run.all("evaluation_failed")
    during, *_, last = run.all("evaluated")
    held_out = held_out_samples(run.config, prepare(run.config))
    assert last["loss"] == pytest.approx(
        their_loss(load_theirs(run.out / "model"), held_out).item(), abs=1e-4
    )
    assert last["loss"] < during["loss"] < run.all("commit")[0]["loss"]
