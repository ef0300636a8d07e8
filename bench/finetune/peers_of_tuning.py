"""TRL, and torchao in a plain loop. Each runs in a process of its own, which `call` starts."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% if turn.role == 'assistant' %}{% generation %}"
    "{{ turn.content }}\n{% endgeneration %}{% else %}{{ turn.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
).replace("\n", "{{ '\\n' }}")


def call(function: str, workdir: Path, **arguments: Any) -> Any:
    request = workdir / "request.json"
    request.write_text(json.dumps(arguments))
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, __file__, function, request], cwd=workdir, env=offline, capture_output=True,
        text=True, timeout=1800, check=False,
    )  # fmt: skip
    if done.returncode:
        raise RuntimeError(f"{function} failed:\n{done.stderr[-3000:]}")
    return json.loads(request.read_text())


def _device(settings: dict[str, Any]) -> str:
    return "cuda" if settings["device"] == "gpu" else "cpu"


def _now(settings: dict[str, Any]) -> float:
    import torch

    if settings["device"] == "gpu":
        torch.cuda.synchronize()
    return time.monotonic()


def save_qwen(settings: dict[str, Any], sizes: dict[str, Any]) -> None:
    """With random weights, and a tokenizer of bytes."""
    import torch
    import transformers

    from viceroy.train.data import tokenizer

    folder = Path(settings["model"])
    with torch.device(_device(settings)):
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes)).bfloat16().save_pretrained(folder)
    for name, content in (tokenizer.files_for_bytes() | {"chat_template.jinja": TEMPLATE.encode()}).items():
        (folder / name).write_bytes(content)


def _trainer(settings: dict[str, Any], model: Any, path: str, **options: Any) -> Any:
    """With packing and without recomputation, as in Viceroy's run."""
    import datasets
    import transformers
    import trl
    from huggingface_hub import snapshot_download

    name = settings["model"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=["token*"])
    # AutoTokenizer would rebuild SmolLM2's tokenizer without its rule for digits.
    words = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    arguments = trl.SFTConfig(
        "trl",
        max_length=settings["seq_len"],
        per_device_train_batch_size=settings["micro_batch"],
        gradient_accumulation_steps=settings["global_batch"] // settings["micro_batch"],
        learning_rate=settings["optimizer"]["lr"],
        bf16=settings.get("precision") == "bf16",
        use_cpu=settings["device"] == "cpu",
        optim="adamw_torch_fused",
        **{"packing": True, "assistant_only_loss": True, "gradient_checkpointing": False} | options,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, Path(path).read_text().splitlines())))
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=words)


def trl_loss(settings: dict[str, Any], ours: str) -> dict[str, Any]:
    """Trains with TRL. The same loop then takes each model's loss, on TRL's own tokens and masks."""
    import torch
    import transformers

    def load(name: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def samples(split: str) -> list[list[list[int]]]:
        rows = _trainer(settings, model, f"{settings['data'][0]}/{split}.jsonl", packing=False).train_dataset
        return [[row["input_ids"], row["labels"]] for row in rows]

    @torch.no_grad()
    def loss(model: Any) -> float:
        total = count = 0
        for tokens, labels in map(torch.tensor, held_out):
            logits = model.eval()(tokens[None]).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum").item()
            count += int((labels[1:] >= 0).sum())
        return total / count

    model = load(settings["model"])
    held_out, trained = samples("validation"), samples("train")
    before, model = loss(model), load(settings["model"])
    _trainer(settings, model, f"{settings['data'][0]}/train.jsonl", num_train_epochs=1).train()
    return {"samples": trained + held_out, "before": before, "theirs": loss(model), "ours": loss(load(ours))}


def trl_speed(settings: dict[str, Any], attention: str, steps: int) -> dict[str, list[float]]:
    """With the `same` attention it calls Viceroy's, on the boundaries that TRL's collator gives."""
    import torch
    import transformers

    from viceroy.train.models.packing import Packing, attend

    def same(module, query, key, value, mask, *, position_ids, cu_seq_lens_q, scaling, **_):
        packing = Packing(position_ids, cu_seq_lens_q if query.is_cuda else None)
        return attend(*(each.transpose(1, 2) for each in (query, key, value)), packing, scaling), None

    transformers.AttentionInterface.register("same", same)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings["model"],
        dtype=torch.float32,
        attn_implementation=attention,
        device_map=_device(settings),
        use_kernels=False,  # It would fetch kernels from the hub, which the benchmark cannot reach.
    )
    for layer in model.model.layers if settings.get("compile") else ():
        layer.forward = torch.compile(layer.forward)
    trainer = _trainer(
        settings, model, settings["data"][0], max_steps=steps, pad_to_multiple_of=settings["seq_len"]
    )
    counts, times, collate = [], [], trainer.data_collator

    def counting(rows: Any) -> Any:
        batch = collate(rows)
        counts.append(int((batch["labels"][:, 1:] >= 0).sum()))
        for name in (
            "max_length_q",
            "max_length_k",
            "cu_seq_lens_k",
            "seq_idx",
        ):  # Unused, so not copied or guarded.
            del batch[name]
        return batch

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(_now(settings))

    trainer.data_collator = counting
    trainer.add_callback(Clock)
    trainer.train()
    each = settings["global_batch"] // settings["micro_batch"]
    return {"time": times, "tokens": [sum(counts[n * each :][:each]) for n in range(steps)]}


def plain_loop(settings: dict[str, Any], fp8: bool, steps: int) -> dict[str, list[float]]:
    """The same Llama, converted as torchao's manual has it."""
    import torch
    from torchao.float8 import convert_to_float8_training

    from viceroy.train.data import Samples
    from viceroy.train.model import build_model
    from viceroy.train.models.passes import build_optimizer, next_token_loss
    from viceroy.train.settings import make_config

    config, device = make_config(**settings), _device(settings)
    model = build_model(config.shape, 0, device)
    if fp8:
        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    if config.compile:
        model.compile_parts()
    optimizer, times = build_optimizer(model, config), []
    for _ in range(steps):
        for _ in range(config.micro_batches):
            tokens = torch.randint(256, (config.micro_batch, config.seq_len + 1), device=device)
            with torch.autocast(device, torch.bfloat16):
                loss = next_token_loss(model, Samples.of_tokens(tokens))
            (loss / config.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(_now(settings))
    return {"time": times, "tokens": [config.global_batch * config.seq_len] * steps}


if __name__ == "__main__":
    path = Path(sys.argv[2])
    path.write_text(json.dumps(globals()[sys.argv[1]](**json.loads(path.read_text()))))
