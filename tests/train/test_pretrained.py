"""Real shapes, and models that come from `transformers` and go back to it."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from runs import DEVICES, check_against_plain_loop, check_ledger

from viceroy._base.usage import UsageError
from viceroy.train import hub, memory
from viceroy.train.data import prepare, tokenizer
from viceroy.train.models.llama import Llama
from viceroy.train.models.weights import fill, stored_rows
from viceroy.train.settings import make_config

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 40, "vocab_size": 259, "max_position_embeddings": 32, "initializer_range": 0.2,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 30,
}  # fmt: skip
VARIANTS = {
    "plain": {},
    "llama3": {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16},
    "biased": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
}


def save_theirs(folder, variant):
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, **VARIANTS[variant]))
    for weight in theirs.parameters():
        if weight.dim() == 1:
            weight.detach().add_(torch.randn_like(weight) / 4)
    theirs.save_pretrained(folder, max_shard_size="30KB")
    for name, content in tokenizer.files_for_bytes().items():
        (folder / name).write_bytes(content)
    return theirs


def load_ours(name):
    shape = make_config(model=str(name)).shape
    model = Llama(shape)
    fill(model, torch.device("cpu"), stored_rows(hub.weight_files(str(name), shape)))
    assert sum(weight.numel() for weight in model.parameters()) == shape.parameters
    return model


@pytest.mark.parametrize(("name", "count"), [("llama3.2-1b", 1_235_814_400), ("llama3-8b", 8_030_261_248)])
def test_presets_have_the_true_sizes(name, count):
    shape = make_config(model=name).shape
    assert sum(weight.numel() for weight in Llama(shape).parameters()) == shape.parameters == count


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers_and_the_description_goes_back(tmp_path, variant):
    tokens = torch.randint(259, (2, 32), generator=torch.Generator().manual_seed(0))
    expected = save_theirs(tmp_path, variant)(tokens).logits
    torch.testing.assert_close(load_ours(tmp_path)(tokens), expected, atol=1e-4, rtol=0)
    shape = make_config(model=str(tmp_path)).shape
    (tmp_path / "config.json").write_text(json.dumps(hub.description(shape, 32)))
    assert make_config(model=str(tmp_path)).shape == shape
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, expected)


def test_a_llama_that_is_not_whole_is_named_with_the_cause(tmp_path):
    save_theirs(tmp_path, "plain")
    good = json.loads((tmp_path / "config.json").read_text())
    for change, cause in [
        ({"model_type": "vit"}, "model_type 'vit', which is no causal language model"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"hidden_size": "24"}, "whole number"),
        ({"intermediate_size": 48}, "config.json makes it"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(good | change))
        with pytest.raises(UsageError, match=cause):
            load_ours(tmp_path)
    os.truncate(min(tmp_path.glob("*.safetensors")), 5000)
    (tmp_path / "config.json").write_text(json.dumps(good))
    with pytest.raises(UsageError, match=r"Cannot read .*safetensors"):
        load_ours(tmp_path)


def their_loss(model, samples):
    tokens = torch.as_tensor(samples)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("device", DEVICES)
def test_a_pretrained_model_trains_split_both_ways_through_a_kill_and_goes_back(train, tmp_path, device):
    theirs = save_theirs(tmp_path / "theirs", "llama3")
    (tmp_path / "text").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(300)))
    run = train(
        *["--model", tmp_path / "theirs", "--data", tmp_path / "text", "--device", device, "--replicas", 2],
        *["--procs-per-replica", 4, "--tensor-parallel", 2, "--recompute", "--global-batch", 8, "--steps", 8],
        *["--min-replicas", 2],
        toml="[optimizer]\nlr = 1e-3\neps = 1e-4\nweight_decay = 0",
    )
    run.wait_for("commit")
    os.kill(run.pid("trainer", replica=1, rank=3), 9)
    run.finish()
    check_ledger(run)
    assert run.all("healed")

    config, corpus = run.config, prepare(run.config)
    optimizer = torch.optim.AdamW(theirs.parameters(), 0, config.optimizer.betas, 1e-4, 0)
    for commit in run.all("commit"):
        optimizer.zero_grad()
        (loss := their_loss(theirs, corpus.samples(*commit["samples"][0]))).backward()
        assert loss.item() == pytest.approx(commit["loss"], abs=1e-4)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-3 * config.lr_factor(commit["step"] - 1)
        optimizer.step()
    back = transformers.AutoModelForCausalLM.from_pretrained(run.out / "model")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(run.out / "model").encode("é \n") == list(
        "é \n".encode()
    )


def test_a_lone_replica_gives_up_its_copies_only_where_it_must(monkeypatch):
    def solo(gibibytes, replica=0, **settings):
        monkeypatch.setattr(memory, "_capacity", lambda _: gibibytes << 30)
        config = make_config(**{"model": "llama3-8b", "replicas": 1} | settings)
        return memory.must_go_solo(config, replica, torch.device("cpu"), 1)

    assert not solo(256)
    assert solo(192)  # The copies would fit, and nothing else.
    assert solo(140)
    for case in ({"replicas": 2}, {"spares": 1}, {"replica": 1}, {"sync": "diloco"}):
        with pytest.raises(memory.TooLarge):
            solo(140, **case)
    with pytest.raises(memory.TooLarge, match=r"119\.7 GiB"):
        solo(80)


def test_the_compiler_is_preloaded_without_asking_the_gpus_driver():
    code = """
import torch, viceroy.train.warm, viceroy._base.gpu_driver
viceroy._base.gpu_driver.has_gpu = lambda: False
torch.cuda.is_available = None
import viceroy.train.warm_compiler
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_job_that_cannot_fit_is_told_so_and_not_restarted(train):
    run = train("--model", "llama3-8b", "--replicas", 2, toml="[shape]\nlayers = 400")
    run.finish(1)
    assert "Use fewer --replicas" in run.output
    assert {event["incarnation"] for event in run.all("proc_started") if "rank" in event} == {0}

    limit = ["prlimit", f"--data={4 << 30}"]
    shape = "[shape]\nvocab_size = 200000\ndim = 8"
    run = train("--replicas", 1, "--micro-batch", 256, out="wide", toml=shape, before=limit)
    run.finish(1)
    assert "Try a smaller --micro-batch" in run.output
    assert len([event for event in run.all("proc_started") if "rank" in event]) == 1


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
def test_a_restarted_replica_compiles_nothing_anew(train, tmp_path, monkeypatch, device):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    flags = ["--replicas", 2, "--min-replicas", 2, "--steps", 100, "--global-batch", 4, "--device", device]
    run = train("--compile", *flags, patience=600)
    run.wait_for("commit", lambda event: event["step"] == 2)
    compiled = set((tmp_path / "kernels/fxgraph").glob("*/*/*"))
    os.kill(run.pid("trainer", replica=1), 9)
    run.finish()
    assert compiled
    assert not run.all("suspended")
    assert set((tmp_path / "kernels/fxgraph").glob("*/*/*")) == compiled
    check_against_plain_loop(run, 20)
    print("Rejoined after", run.all("rejoined")[0]["seconds"], "s")


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_smollm2_by_name_has_the_same_logits_and_trains_on(train):
    name = "HuggingFaceTB/SmolLM2-135M"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    words = transformers.AutoTokenizer.from_pretrained(name)
    tokens = words("The capital of France is Paris, and that of Japan is", return_tensors="pt").input_ids
    with torch.no_grad():
        torch.testing.assert_close(load_ours(name)(tokens), theirs(tokens).logits, atol=1e-3, rtol=0)

    source = json.decoder.__file__
    run = train("--model", name, "--data", source, "--replicas", 1, "--steps", 2, "--seq-len", 32,
                "--global-batch", 2, patience=600)  # fmt: skip
    run.finish()
    samples = prepare(run.config).samples(0, 2)
    before = their_loss(theirs, samples).item()
    assert run.all("commit")[0]["loss"] == pytest.approx(before, abs=1e-3)
    assert their_loss(transformers.AutoModelForCausalLM.from_pretrained(run.out / "model"), samples) < before
    assert transformers.AutoTokenizer.from_pretrained(run.out / "model")("Paris") == words("Paris")
