"""`--lora`, against PEFT in a plain loop. The frozen weights must never be in the job's state."""

import json
import shutil

import families
import peft
import pytest
import torch
from families import (
    config_for,
    export,
    load_ours,
    load_theirs,
    stored_in,
    their_loss,
    through_a_kill,
    train_plainly,
)
from runs import DEVICES, command, kill
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from viceroy import cli
from viceroy._base.usage import UsageError
from viceroy.storage import checkpoint_files
from viceroy.train import settings
from viceroy.train.data import prepare
from viceroy.train.evaluator import held_out_samples
from viceroy.train.models.passes import next_token_loss

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("alone")]
heavy, alone = pytest.mark.heavy, families.alone
ATTENTION = ("k_proj", "o_proj", "q_proj", "v_proj")
TARGETS = {
    "qwen3": ("down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"),
    "gpt2": ("c_attn", "c_fc", "c_proj"),  # Its weights are transposed.
    # The shared expert has the names that the others' weights have in the files.
    "qwen2_moe": ("down_proj", "gate_proj", *ATTENTION[:3], "shared_expert_gate", "up_proj", "v_proj"),
    "mamba": ("dt_proj", "in_proj", "x_proj"),  # PEFT refuses `out_proj`.
}


def with_adapter(source, folder):
    return peft.PeftModel.from_pretrained(load_theirs(source), folder, is_trainable=True)


def adapter_of(model):
    return peft.get_peft_model_state_dict(model)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[heavy] * (each == "mamba")) for each in TARGETS]
)
def test_it_trains_and_merges_as_peft_does(family, tmp_path):
    source = families.save(tmp_path / "source", family)
    config = config_for(source, lora=4, steps=3, recompute=True)
    assert (config.lora_targets, config.lora_alpha) == (TARGETS[family], 8)
    corpus, ours = prepare(config), load_ours(config)
    theirs = with_adapter(source, export(ours, tmp_path / "first", adapter=True))
    assert theirs.get_nb_trainable_parameters()[0] == config.architecture.trained
    samples = corpus.batch(0, 2)
    assert_close(their_loss(theirs, samples), their_loss(load_theirs(source), samples))

    expected = train_plainly(theirs, config, corpus)
    assert train_plainly(ours.network, config, corpus, next_token_loss) == pytest.approx(expected, abs=1e-5)
    assert_close(
        stored_in(export(ours, tmp_path / "last", adapter=True)), adapter_of(theirs), atol=1e-5, rtol=0
    )
    # The folder alone is enough, since it names the source.
    assert_close(their_loss(load_theirs(tmp_path / "last"), samples), their_loss(theirs, samples))
    merged = load_theirs(export(ours, tmp_path / "merged")).state_dict()
    assert_close(merged, theirs.merge_and_unload().state_dict(), atol=1e-5, rtol=0)
    assert not all(map(torch.equal, merged.values(), load_theirs(source).state_dict().values()))


def test_frozen_weights_are_kept_in_bf16_and_merged_from_the_source(tmp_path):
    source = families.save(tmp_path / "source", "qwen3", torch.float16)
    config = config_for(source, lora=2, precision="bf16", lora_targets="q_proj,layers.1.mlp.up_proj")
    blank = load_ours(config, blank=True)
    assert {each.dtype for each in blank.frozen() if each.dim() > 1} == {torch.bfloat16}
    trained = [each for each in blank.module.parameters() if each.requires_grad]
    assert [(each.dtype, bool(each.any())) for each in trained] == [(torch.float32, False)] * 8
    samples = prepare(config).batch(0, 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = next_token_loss(blank.network, samples).item()
    assert loss == pytest.approx(their_loss(load_theirs(source), samples).item(), abs=0.02)
    assert_close(stored_in(export(blank, tmp_path / "merged")), stored_in(source), atol=0, rtol=0)
    with pytest.raises(UsageError, match="lm_head is no linear layer of its blocks, which have down_proj, "):
        config_for(source, lora=2, lora_targets="lm_head")


def parse(*flags):
    return settings.from_flags(cli._parser().parse_args(["train", *map(str, flags)]))


def test_the_defaults_suit_fine_tuning(tmp_path):
    flags = ["--model", families.save(tmp_path / "source", "qwen3"), "--seq-len", 64]
    config = parse(*flags, "--lora", 2, "--data", families.write_chats(tmp_path / "chats.jsonl"))
    assert (config.optimizer.lr, config.optimizer.weight_decay, config.precision) == (2e-4, 0, "auto")
    assert (config.epochs, config.steps) == (1, -(-prepare(config).samples_per_epoch // 12))
    (tmp_path / "text").write_text("words " * 99)
    config = parse(*flags, "--data", tmp_path / "text")
    assert (config.optimizer.lr, config.steps) == (2e-5, 200)


def check_against_peft(run, source, tmp_path, tolerance=2e-5):
    config = run.config
    theirs = with_adapter(
        source, export(load_ours(families.on_a_cpu(config)), tmp_path / "first", adapter=True)
    )
    expected = train_plainly(theirs, config, corpus := prepare(config))
    assert [commit["loss"] for commit in run.all("commit")] == pytest.approx(expected, abs=10 * tolerance)
    held_out = their_loss(theirs, held_out_samples(config, corpus)).item()
    assert run.all("evaluated")[-1]["loss"] == pytest.approx(held_out, abs=10 * tolerance)
    assert_close(stored_in(run.out / "model"), adapter_of(theirs), atol=tolerance, rtol=0)
    return theirs


@pytest.mark.parametrize("device", DEVICES)
def test_through_a_kill_only_the_adapter_is_healed_and_saved(train, tmp_path, device):
    source = families.save(tmp_path / "source", "qwen3")
    flags = ["--lora", 2, "--merge", "--procs-per-replica", 2, "--device", device, "--precision", "fp32"]
    run = through_a_kill(train, tmp_path, source, *flags)
    theirs = check_against_peft(run, source, tmp_path)
    merged = load_theirs(run.out / "merged").state_dict()
    assert_close(merged, theirs.merge_and_unload().state_dict(), atol=1e-4, rtol=0)
    assert not (run.out / "model/config.json").exists()

    known = run.config.architecture
    assert 4 * known.parameters > 2 * 12 * known.trained  # Or else the next line would prove nothing.
    assert all(0 < event["bytes"] < 1.5 * 12 * known.trained for event in run.all("healed"))
    names = checkpoint_files.shapes(run.all("checkpoint")[-1]["path"])
    assert all(".lora_" in name or "inv_freq" in name for name in names)
    assert cli.main(["export", str(run.out), str(tmp_path / "newest.safetensors")]) == 0
    assert_close(load_file(tmp_path / "newest.safetensors"), stored_in(run.out / "model"), atol=0, rtol=0)

    for flags in (["--lora", 4], ["--set", "lora_alpha=1"], ["--set", "lora_targets=q_proj"]):
        with pytest.raises(UsageError, match="--resume cannot change lora"):
            parse("--out", run.out, "--resume", *flags)
    # 32 samples are done, and the rest of three epochs goes in steps of six.
    longer = parse("--out", run.out, "--resume", "--epochs", 3, "--global-batch", 6, "--lr", 1e-5)
    assert longer.steps == 8 + -(-(3 * prepare(longer).samples_per_epoch - 32) // 6)
    assert (longer.optimizer.lr, longer.optimizer.eps) == (1e-5, 1e-3)
    assert parse("--out", run.out, "--resume", "--precision", "fp8", "--device", "gpu").compile
    assert "unforked" not in run.output


@heavy
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
def test_frozen_weights_in_bf16_are_sharded_beside_the_adapter(train, tmp_path, family, device):
    source = families.save(tmp_path / "source", family, torch.bfloat16)
    flags = ["--lora", 2, "--procs-per-replica", 2, "--recompute", "--device", device, "--precision", "bf16"]
    check_against_peft(through_a_kill(train, tmp_path, source, *flags), source, tmp_path, 1e-2)


@heavy
def test_a_resume_needs_the_same_frozen_weights_and_may_shard_and_merge_them(train, tmp_path):
    source = families.save(tmp_path / "source", "qwen3", vocab_size=50_000)
    rate = ["--set", "schedule.decay=none", "--warmup", 0]
    first = through_a_kill(train, tmp_path, source, "--lora", 2, *rate, "--eval-every", 1, steps=4)
    assert not first.all("evaluation_failed")
    moved = shutil.move(source, tmp_path / "moved")
    refused = command("train", "--out", first.out, "--resume", "--steps", 6, "--tokenizer", moved)
    assert refused.returncode == 2, refused.stderr

    # One weight, which the controller's probes of the file pass over.
    shutil.copytree(moved, source)
    index = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    tensors = load_file(path := source / index["model.embed_tokens.weight"])
    tensors = {name: each.clone() for name, each in tensors.items()}
    tensors["model.embed_tokens.weight"][100, 0] += 1
    save_file(tensors, path, {"format": "pt"})
    (changed := train("--resume", "--steps", 6, earlier=first)).finish(1)
    assert "frozen weights, had other values" in changed.output

    shutil.rmtree(source)
    second = train("--resume", "--steps", 6, "--model", moved, "--procs-per-replica", 2, earlier=first)
    second.finish()
    second.events[:0] = first.all("commit")
    theirs = check_against_peft(second, moved, tmp_path)
    train("--resume", "--merge", earlier=second).finish()
    merged = load_theirs(first.out / "merged").state_dict()
    assert_close(merged, theirs.merge_and_unload().state_dict(), atol=1e-4, rtol=0)


@heavy
def test_a_replica_that_cannot_read_the_source_stops_no_other(train, tmp_path):
    source = families.save(tmp_path / "source", "qwen3")
    data = families.write_chats(tmp_path / "chats.jsonl")
    run = train(
        "--model",
        source,
        "--data",
        data,
        "--lora",
        2,
        "--replicas",
        2,
        "--steps",
        10**6,
        "--max-restarts",
        99,
    )
    run.wait_for("run_started")
    run.wait_for_all_replicas()
    source.rename(tmp_path / "away")
    kill(run.pid("trainer", replica=1))
    run.wait_for("failure", lambda event: "Cannot read" in event["cause"])
    run.wait_for("commit")
    (tmp_path / "away").rename(source)
    run.wait_for("rejoined")


@heavy
def test_diloco_trains_an_adapter(train, tmp_path):
    source = families.save(tmp_path / "source", "qwen3")
    flags = ["--lora", 2, "--sync", "diloco", "--sync-every", 2, "--set", "lora_dropout=0.1"]
    run = through_a_kill(train, tmp_path, source, *flags, steps=20)
    held_out = held_out_samples(run.config, prepare(run.config))
    before, after = (their_loss(load_theirs(each), held_out).item() for each in (source, run.out / "model"))
    assert before - 0.1 > after == pytest.approx(run.all("evaluated")[-1]["loss"], abs=1e-4)
