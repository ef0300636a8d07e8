"""Tiny models of many families, chats for them, and a plain loop of `transformers` to compare with."""

import dataclasses
import json
import random

import pytest
import torch
import transformers
from runs import check_ledger, kill
from safetensors import safe_open

from viceroy.train import result, weight_files
from viceroy.train.data import IGNORED, prepare, tokenizer
from viceroy.train.export import describe
from viceroy.train.models.choice import make_model
from viceroy.train.settings import make_config

SIZES = {
    "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 8, "intermediate_size": 48, "max_position_embeddings": 128,
}  # fmt: skip
COMMON = {
    "vocab_size": 259,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 10,
    "pad_token_id": 0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 32}
CAPPED = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
EXPERT_SIZES = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
ALL, DENSE_MASK, OWN_LOGITS = {"packs", "flash", "plain_head"}, {"packs", "plain_head"}, {"packs", "flash"}
# Each with its settings, and with what the probe must find it to allow.
FAMILIES = {
    "qwen3": (SIZES | {"tie_word_embeddings": True}, ALL),
    "mistral": (SIZES | {"sliding_window": 7}, ALL),
    "llama": (SIZES | {"rope_parameters": YARN}, ALL),
    "gpt2": ({"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128} | NO_DROPOUT, ALL),
    "phi": (SIZES, ALL),  # Its output layer has a bias.
    "granite": (SIZES | {"logits_scaling": 4.0, "attention_multiplier": 0.5}, OWN_LOGITS),
    "gemma2": (SIZES | CAPPED | {"sliding_window": 7}, {"packs"}),
    # Eleven experts, so that the tenth must not be taken for the second. Both are stored expert by expert.
    "mixtral": (SIZES | {"num_local_experts": 11, "router_aux_loss_coef": 0.5}, ALL),
    "qwen2_moe": (SIZES | {"num_experts": 6, "num_experts_per_tok": 2} | EXPERT_SIZES, ALL),
    "gpt_oss": (SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7}, DENSE_MASK),
    # It freezes its router's bias itself.
    "afmoe": (SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7} | EXPERT_SIZES, ALL),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}, {"plain_head"}),
    # Only its last layer is a convolution, which sees the tokens before a conversation's first.
    "lfm2": (SIZES | {"layer_types": ["full_attention", "full_attention", "conv"]}, {"plain_head"}),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, {"plain_head"}),
}  # fmt: skip
TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
# Adam's usual epsilon would blow up the rounding errors of gradients that should be zero.
SETTINGS = {
    "seq_len": 64,
    "replicas": 2,
    "micro_batch": 2,
    "global_batch": 4,
    "precision": "fp32",
    "router_loss": 0,
}
OPTIMIZER = {"lr": 3e-3, "eps": 1e-3, "weight_decay": 0.1}
TOML = "router_loss = 0\n[optimizer]\n" + "".join(f"{key} = {value}\n" for key, value in OPTIMIZER.items())


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """With a cache of its own, on one thread."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def settings_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family][0] | changes)


def add_tokenizer(folder):
    for name, content in tokenizer.files_for_bytes().items():
        (folder / name).write_bytes(content)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def save(folder, family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(settings_of(family, **changes))
    for weight in model.parameters():
        if weight.dim() == 1:  # Or else a norm or a bias that was not loaded would go unnoticed.
            weight.detach().add_(torch.randn_like(weight) / 8)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB")
    add_tokenizer(folder)
    return folder


def write_chats(path, count=120):
    """Their answers differ much in length, so a mean of means is not the mean over the tokens."""
    draw, lines = random.Random(0), []
    for _ in range(count):
        turns = []
        for number in draw.sample(range(1, 9), draw.choice([1, 1, 2])):
            turns.append({"role": "user", "content": f"{number}x?"})
            turns.append({"role": "assistant", "content": "ab"[number % 2] * number * draw.choice([1, 2])})
        lines.append(json.dumps({"messages": turns}))
    path.write_text("\n".join(lines))
    return path


def config_for(folder, **settings):
    data = write_chats(folder.parent / "chats.jsonl")
    return make_config(
        **SETTINGS | {"model": str(folder), "data": [str(data)], "optimizer": OPTIMIZER} | settings
    )


def on_a_cpu(config):
    return dataclasses.replace(config, precision="fp32", compile=False)


def load_ours(config, blank=False, device="cpu"):
    model = make_model(config)
    model.load(torch.device(device), blank)
    return model


def load_theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def export(model, folder, adapter=False):
    """What the end of a run does, in one process."""
    contents = result.contents(model, adapter)
    entries = [entry for part in contents.parts for entry in part]
    draft = weight_files.Draft(folder, entries, adapter, model.config.export.shard_gb * 1e9)
    draft.begin()
    weight_files.put(draft.places, result.export(model, adapter, range(len(contents.parts)), None, 0))
    draft.publish()
    describe(model.config, {"byte_tokens": True}, folder, contents.descriptions)
    return folder


def stored_in(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def their_loss(model, samples):
    """Every conversation by itself, so that nothing can leak and no position is given."""
    total = 0
    for inputs, targets, positions in zip(samples.inputs, samples.targets, samples.positions, strict=True):
        starts = (positions == 0).nonzero()[1:, 0]
        for tokens, wanted in zip(inputs.tensor_split(starts), targets.tensor_split(starts), strict=True):
            if (wanted != IGNORED).any():
                logits = model(input_ids=tokens[None], use_cache=False).logits[0]
                total = total + torch.nn.functional.cross_entropy(logits.float(), wanted, reduction="sum")
    return total / samples.trained


def train_plainly(model, config, corpus, loss_of=their_loss, steps=None):
    """Returns each step's loss."""
    values, trained = config.optimizer, [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.dim() > 1], "weight_decay": values.weight_decay},
        {"params": [each for each in trained if each.dim() <= 1], "weight_decay": 0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, values.lr, values.betas, values.eps), []
    for step in range(steps or config.steps):
        optimizer.zero_grad()
        loss = loss_of(model, corpus.batch(step * config.global_batch, (step + 1) * config.global_batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, values.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = values.lr * config.lr_factor(step)
        optimizer.step()
        losses.append(loss.item())
    return losses


def through_a_kill(train, tmp_path, source, *flags, steps=8, **options):
    """The others wait for the replica, so that it has healed before the run ends."""
    run = train(
        *["--model", source, "--data", write_chats(tmp_path / "chats.jsonl"), "--seq-len", 64],
        *["--replicas", 2, "--min-replicas", 2, "--micro-batch", 2, "--global-batch", 4, "--steps", steps],
        *flags,
        toml=TOML,
        **options,
    )
    run.wait_for("commit")
    kill(run.pid("trainer", replica=1, rank=0))
    run.finish()
    check_ledger(run, prepare(run.config))
    assert run.all("healed")
    return run
