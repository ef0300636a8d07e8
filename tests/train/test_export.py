"""A folder gives the model and the tokens that it gives `transformers`, and the export keeps what it had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from viceroy import cli
from viceroy._base.usage import UsageError
from viceroy.train import export, hub
from viceroy.train.data import prepare, tokenizer
from viceroy.train.models.llama import Llama
from viceroy.train.models.weights import fill, stored_rows
from viceroy.train.settings import make_config

pytestmark = pytest.mark.slow

GENERATION = {"bos_token_id": 257, "eos_token_id": [256, 258], "pad_token_id": 256}
GENERATION |= {"do_sample": True, "temperature": 0.6}
TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for turn in messages %}
  {% if turn.role == 'nobody' %}{{ raise_exception('Who is that?') }}{% endif %}
{{ turn.role }}{{ turn.name }}: {% generation %}{{ turn.content }}<stop>{% endgeneration %}
{% endfor %}"""
TEXT = "One <stop> two <late> and <pad>, é. " * 9 + "The end."


def update(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {key: value for key, value in GENERATION.items() if key.endswith("_id")}
    config = transformers.LlamaConfig(vocab_size=264, initializer_range=0.3, **shape, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    Path("base/generation_config.json").write_text(json.dumps(GENERATION))
    native = tokenizers.Tokenizer.from_str(tokenizer.files_for_bytes()["tokenizer.json"].decode())
    native.add_special_tokens(["<end>", "<start>", "<stop>"])
    native.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", None, [("<start>", 257)])
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=native, bos_token="<start>", eos_token="<end>", extra_special_tokens=["<stop>"]
    )
    words.chat_template = {"default": TEMPLATE, "brief": "{{ messages[0].content }}"}
    words.save_pretrained("base")
    late = {"content": "<late>", "special": True, "normalized": False}
    update("base/tokenizer_config.json", added_tokens_decoder={"259": late}, pad_token="<pad>")
    Path("text.txt").write_text(TEXT)


def tokens_of(data, **settings):
    (stream,) = prepare(make_config(data=data, seq_len=4, **settings)).streams
    return stream.read(0, stream.tokens).tolist()


def exported(**settings):
    config = make_config(**{"data": "text.txt", "seq_len": 4} | settings)
    start = json.loads(json.dumps(export.plan(config, prepare(config), {})))
    Path("out").mkdir(exist_ok=True)
    export.describe(config, start, Path("out"))
    return {path.name: json.loads(path.read_text()) for path in Path("out").glob("*.json")}


def stale_shards(weights):
    save_file({name: each + 1 for name, each in weights.items()}, "base/model-1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model-1.safetensors")}
    Path("base/model.safetensors.index.json").write_text(json.dumps(index))


def named_weights(weights):
    save_file({name: each * 2 for name, each in weights.items()}, "base/best.safetensors")
    update("base/config.json", transformers_weights="best.safetensors")


def tied(keep):
    def change(weights):
        update("base/config.json", tie_word_embeddings=True)
        save_file(keep(weights), "base/model.safetensors")

    return change


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FOLDERS = {
    "stale shards": stale_shards,
    "named weights": named_weights,
    "tied, with a head of its own": tied(lambda weights: weights),
    "tied, with only a head": tied(lambda weights: {k: v for k, v in weights.items() if "embed" not in k}),
    "no prefix": tied(lambda weights: {k[6:]: v for k, v in weights.items() if k.startswith("model.")}),
    "both rotary keys": lambda _: update("base/config.json", rope_scaling={"type": "linear", "factor": 4.0}),
    "context at the top": lambda _: update(
        "base/config.json",
        rope_parameters=LLAMA3 | {"original_max_position_embeddings": 999},
        original_max_position_embeddings=16,
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_model_is_the_one_that_transformers_loads_and_goes_back_the_same(name):
    FOLDERS[name]({key: each.clone() for key, each in load_file("base/model.safetensors").items()})
    tokens = torch.arange(32)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained("base")(tokens).logits
    shape = make_config(model="base").shape
    fill(model := Llama(shape), torch.device("cpu"), stored_rows(hub.weight_files("base", shape)))
    torch.testing.assert_close(model(tokens), expected, atol=1e-4, rtol=0)
    exported(model="base")
    save_file(model.state_dict(), "out/model.safetensors")
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained("out")(tokens).logits, expected)


def test_an_adapter_is_not_passed_over():
    Path("base/adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="merge_and_unload"):
        make_config(model="base")


def test_a_model_whose_path_is_not_utf8_is_refused():
    odd = str(Path("base").rename("b\udcfc"))
    with pytest.raises(UsageError, match="path in UTF-8"):
        hub.weight_files(odd, make_config(model=odd).shape)


@pytest.mark.parametrize("split", [False, True])
def test_the_tokens_are_those_of_transformers_before_and_after(split):
    ours = tokens_of("text.txt", model="base", split_special_tokens=split)
    assert ({258, 259, 260} <= set(ours)) != split
    exported(model="base", split_special_tokens=split)
    for folder in ("base", "out"):
        words = transformers.AutoTokenizer.from_pretrained(folder)
        assert [*words(TEXT, split_special_tokens=split).input_ids, 256] == ours


def test_the_export_of_a_chat_model_has_its_template_and_stops_at_the_end_of_a_turn():
    turns = [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"messages": turns, "tools": [{"name": "<é>", "arity": 2}]}, {"messages": turns, "tools": None}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copytree("base", "plain", ignore=shutil.ignore_patterns("*.jinja"))
    for name, stops in [("base", [256, 258]), ("plain", 256), ("bytes", None)]:
        settings = {"data": "a.jsonl", "tokenizer": name, "seq_len": 128}
        assert exported(**settings)["config.json"]["eos_token_id"] == stops
        words = transformers.AutoTokenizer.from_pretrained("out")
        expected = [words.apply_chat_template(row["messages"], tools=row["tools"]).input_ids for row in rows]
        (stream,) = prepare(make_config(**settings)).streams
        assert stream.read(0, stream.tokens).tolist() == expected[0] + expected[1]


def test_the_export_has_nothing_that_only_transformers_5_reads():
    files = exported(model="base")
    assert not {"rope_parameters", "dtype"} & files["config.json"].keys()
    settings = files["tokenizer_config.json"]
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (settings["additional_special_tokens"], settings.get("extra_special_tokens")) == (["<stop>"], None)
    assert "token_type_ids" not in settings["model_input_names"]


def test_the_token_that_ended_documents_also_stops_generation():
    files = exported(model="base", end_token="<late>")
    for name in hub.DESCRIPTIONS:
        assert files[name]["eos_token_id"] == [256, 258, 259]


def test_numbers_of_tokens_are_kept_only_where_another_tokenizer_agrees():
    shutil.copytree("base", "other")
    Path("other/tokenizer.json").write_text(Path("base/tokenizer.json").read_text().replace("<start>", "<s>"))
    update("other/tokenizer_config.json", bos_token="<s>")
    kept = exported(model="base", tokenizer="other")["generation_config.json"]
    assert kept == {key: value for key, value in GENERATION.items() if key != "bos_token_id"}


def test_a_tokenizer_of_bytes_goes_only_with_bytes():
    assert cli.main(["prepare", "--data", "text.txt", "--out", "prepared"]) == 0
    for data in ("text.txt", "prepared"):
        exported(data=data)
        assert transformers.AutoTokenizer.from_pretrained("out").encode("Ċ\n") == list("Ċ\n".encode())
    np.save("ready.npy", np.arange(200))
    assert exported(data="ready.npy").keys() == {"config.json"}


def test_a_run_keeps_its_sources_settings_after_the_source_has_gone(train):
    Path("set").mkdir()
    for name in ("README.md", "train.txt", "val.txt"):
        Path("set", name).write_text(TEXT)
    flags = ["--replicas", 1, "--global-batch", 2, "--seq-len", 8, "--checkpoint-dir", "kept"]
    first = train("--model", "base", "--data", "set", "--steps", 1, *flags)
    first.finish()
    assert "evaluating on: set/val.txt" in first.output
    templates = transformers.AutoTokenizer.from_pretrained("base").chat_template
    shutil.rmtree("base")
    train("--resume", "--steps", 2, earlier=first).finish()
    for folder in ("run/model", "kept/model"):
        settings = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config
        assert {key: getattr(settings, key) for key in GENERATION} == GENERATION
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates
    assert cli.main(["export", "run", "newest.safetensors"]) == 0
    torch.testing.assert_close(load_file("newest.safetensors"), first.weights(), atol=0, rtol=0)
