"""Conversations, instructions and completions: which tokens are trained, and how samples fill rows."""

import collections
import csv
import importlib.util
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
from runs import check_ledger

from viceroy import cli
from viceroy._base.usage import UsageError
from viceroy.train import identity
from viceroy.train.data import IGNORED, packing, prepare, prepared, tokenizer
from viceroy.train.data.shards import Flag
from viceroy.train.settings import make_config

START, END = "<|im_start|>", "<|im_end|>"
SPECIAL = [START, END, "<s>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


CHAT = [
    {"role": "system", "content": "Be kind."},
    user("Hi é"),
    assistant("Hello 🙂"),
    user("And?"),
    assistant("Bye"),
]
WITH_TOOLS = [
    user("Sum?"),
    assistant(None, tool_calls=[CALL]),
    {"role": "tool", "content": "2"},
    assistant("Two"),
]


def real_template(name):
    """TRL keeps the templates of many models."""
    return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def use_template(source):
    Path("words/chat_template.jinja").write_text(source)


@pytest.fixture(autouse=True)
def native(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=made.pre_tokenizer.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator(["user assistant system Hello Bye Hello\n\n"], trainer)
    os.mkdir("words")
    made.save("words/tokenizer.json")
    Path("words/tokenizer_config.json").write_text(json.dumps({"eos_token": END, "bos_token": "<s>"}))
    use_template(TEMPLATE)
    return made


def save(rows, name="a.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def corpus_of(data, tell=lambda line: None, **settings):
    return prepare(make_config(**{"data": data, "tokenizer": "words", "seq_len": 2048} | settings), tell)


def stored(data, **settings):
    """Each sample's tokens and mask, in the order of the file."""
    (stream,) = corpus_of(data, **settings).streams
    tokens, flags = stream.read(0, stream.tokens), stream.flags(0, stream.tokens)
    starts = np.flatnonzero(flags & Flag.FIRST)[1:]
    masks = np.split(flags & Flag.TRAINED, starts)
    return [(ids.tolist(), mask.tolist()) for ids, mask in zip(np.split(tokens, starts), masks, strict=True)]


def shown(row, name="a.jsonl", **settings):
    """The row's samples as text, with «» around what is trained."""
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 2), name)
    else:
        save([row] * 2, name)
    samples, words = stored(name, **settings), tokenizer.load(settings.get("tokenizer", "words"))
    decode = words.decode if words else lambda tokens: bytes(tokens).decode()
    texts = []
    for tokens, mask in samples[: len(samples) // 2]:
        parts = np.split(tokens, np.flatnonzero(np.diff(mask)) + 1)
        texts.append(
            "".join(("«{}»" if n % 2 else "{}").format(decode(p.tolist())) for n, p in enumerate(parts))
        )
    return texts


def turn(role, text):
    return f"{START}{role}\n{text}{END}\n"


def answer(text):
    return f"{START}assistant\n«{text}{END}\n»"


ONE = turn("user", "Hi") + answer("Hello")
TWO = ONE + turn("user", "And?") + answer("Bye")
PROMPTED = turn("user", "Hi") + turn("assistant", "Hello") + turn("user", "And?") + answer("Bye")
TURNS = [user("Hi"), assistant("Hello"), user("And?"), assistant("Bye")]
CALLED = turn("user", "Sum?") + answer(json.dumps(CALL["function"])) + turn("tool", "2") + answer("Two")


def share_gpt(*pairs):
    return [{"from": who, "value": text} for who, text in pairs]


FORMS = {
    "messages": ({"messages": TURNS}, TWO),
    "a last turn with no answer": ({"messages": TURNS[:3]}, ONE),
    "messages beside text": ({"text": "All of it", "Messages": TURNS}, TWO),
    "messages in a string": ({"messages": json.dumps(TURNS)}, TWO),
    "content in parts": ({"messages": [user([{"type": "text", "text": t} for t in "Hi"]),
        assistant([{"type": "text", "text": "Hello"}])]}, ONE),
    "a weight of zero": ({"messages": [TURNS[0], assistant("Hello", weight=0), *TURNS[2:]]}, PROMPTED),
    "tool calls": ({"messages": WITH_TOOLS}, CALLED),
    "arguments in JSON": ({"messages": [user("Sum?"), assistant("", tool_calls=[
        {"function": {"name": "add", "arguments": '{"a":1}'}}]), *WITH_TOOLS[2:]]}, CALLED),
    "OpenAI's older calls": ({"messages": [user("Sum?"), assistant(None, function_call={
        "name": "add", "arguments": '{"a":1}'}), {"role": "function", "name": "add", "content": "2"},
        assistant("Two")]}, CALLED),
    "ShareGPT": (
        {"system": "Be kind.", "conversations": share_gpt(("human", "Hi"), ("gpt", "Hello"))},
        turn("system", "Be kind.") + ONE,
    ),
    "ShareGPT with tools": ({"conversations": share_gpt(("human", "Sum?"), (
        "function_call", json.dumps(CALL["function"])), ("observation", "2"), ("gpt", "Two"))}, CALLED),
    "prompt and completion": ({"prompt": "Say:", "completion": " Hello"}, f"Say:« Hello{END}»"),
    "a token across both": ({"prompt": "Say: ", "completion": "Hello"}, f"Say:« Hello{END}»"),
    "both as messages": ({"prompt": TURNS[:3], "completion": TURNS[3:]}, PROMPTED),
    "both as messages in strings": (
        {"prompt": json.dumps(TURNS[:3]), "completion": json.dumps(TURNS[3:])}, PROMPTED,
    ),
    "a completion that repeats the prompt": ({"prompt": "Hi", "completion": json.dumps(TURNS)}, TWO),
    "an answer in JSON": (
        {"prompt": "Go:", "completion": (TRIP := '[{"from": "Rome", "value": 3}]')}, f"Go:«{TRIP}{END}»",
    ),
    "an answer that is a chat in JSON": (
        {"prompt": "Chat:", "completion": json.dumps(TURNS)}, f"Chat:«{json.dumps(TURNS)}{END}»",
    ),
    "Alpaca": (
        {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Instruction"},
        turn("user", "Add\n\n1 2") + answer("3"),
    ),
    "Alpaca with history": (
        {"instruction": "And?", "input": None, "output": "Bye", "history": [["Hi", "Hello"]]}, TWO,
    ),
    "Dolly": ({"instruction": "Hi", "context": "", "response": "Hello", "conversation": 7}, ONE),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_only_the_answers_are_trained(name):
    row, expected = FORMS[name]
    assert shown(row) == shown(row, "a.parquet") == [expected]


def test_the_user_may_name_the_fields():
    assert shown({"question": "Hi", "answer": "Hello"}, text_field="question,answer") == [ONE]
    assert shown({"chosen": TURNS, "messages": TURNS[:2]}, text_field="chosen") == [TWO]
    assert not corpus_of(save([FORMS["Alpaca"][0]] * 9), text_field="text", seq_len=4).is_packed


def test_a_table_may_hold_conversations():
    Path("a.csv").write_text("instruction;output\n" + "Hi;Hello\n" * 2)
    assert stored("a.csv") == stored(save([{"messages": TURNS[:2]}] * 2))


def test_any_named_cell_may_hold_messages():
    def table(*rows):
        with open("a.csv", "w", newline="") as file:
            csv.writer(file).writerows([("ask", "chosen"), *rows])
        return "a.csv"

    expected, cells = stored(save([{"messages": TURNS}] * 2)), ("Hi", json.dumps(TURNS))
    assert stored(table(cells, cells), text_field="chosen") == expected
    assert stored("a.csv", text_field="ask,chosen") == expected
    assert not corpus_of(table(("", "Some code"), cells), text_field="chosen", seq_len=4).is_packed
    with pytest.raises(UsageError, match=r"line 2: .* as Python prints them"):
        corpus_of(table(("Hi", str(TURNS))), text_field="chosen")
    for older in (1, 2):
        save([{"text": cells[1], "messages": TURNS}] * 2)
        assert not corpus_of("a.jsonl", data_format=older, seq_len=4).is_packed


@pytest.mark.slow
def test_columns_that_datasets_stores_as_json_are_decoded(tmp_path):
    import datasets

    def check(rows, expected):
        loaded = datasets.Dataset.from_json(save(rows, "mixed.jsonl"), cache_dir=str(tmp_path / "hf"))
        assert "Json" in str(loaded.features)
        loaded.save_to_disk("set")
        loaded.to_parquet("set.parquet")
        assert stored("set") == stored("set.parquet") == stored(save(expected))

    lines = 'Line "one"\nLine é/two'
    rows = [{"instruction": "Hi", "output": each} for each in (lines, "42", '{"a": 1}', "true")]
    check([*rows, {"instruction": "Hi", "output": 3}], [*rows, {"instruction": "Hi", "output": "3"}])
    rows = [
        {"messages": [user("Hi"), assistant(each)]} for each in (lines, "42", [{"type": "text", "text": "A"}])
    ]
    check(rows, rows)
    call = {"function": {"name": "add", "arguments": {"a": 1, "b": None}}}
    rows = [{"messages": [user(lines), assistant("", tool_calls=[call])]}, {"messages": TURNS}]
    check(rows, rows)


def test_older_formats_keep_a_column_of_json_as_it_is_stored():
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array(['"a\\nb"'], pyarrow.json_())}), "a.pq")
    for data_format, text in [(1, b'"a\\nb"\n'), (2, b'"a\\nb"\n'), (3, b"a\nb\n")]:
        (stream,) = corpus_of("a.pq", tokenizer="bytes", seq_len=1, data_format=data_format).streams
        assert bytes(stream.read(0, stream.tokens).tolist()) == text


def test_openais_older_functions_are_tools():
    use_template(real_template("qwen3"))
    function = {"name": "add", "description": "Adds"}
    (text,) = shown({"messages": TURNS[:2], "functions": [function]})
    assert json.dumps({"type": "function", "function": function}) in text
    assert shown({"messages": TURNS[:2], "functions": "def f(): pass"}) == shown({"messages": TURNS[:2]})


THOUGHT = [user("Hi"), assistant("Hello", reasoning_content="Hm")]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("template", "row", "part"),
    [
        ("smollm2", {"messages": THOUGHT}, "reasoning"),
        ("smollm2", {"messages": TURNS, "tools": TOOLS}, "the list of tools"),
        (
            "llama3_1",
            {"messages": [user("Sum?"), assistant("Wait", tool_calls=[CALL])]},
            "the text of an answer",
        ),
        ("deepseek_r1_distill", {"messages": [CHAT[0], *CHAT[:3]]}, "a system turn"),
        ("llama3_1", {"messages": WITH_TOOLS, "tools": TOOLS}, None),
        ("qwen3", {"messages": [CHAT[0], *THOUGHT, *WITH_TOOLS], "tools": TOOLS}, None),
        ("mistral_7b_v0_3", {"messages": CHAT}, None),
    ],
    ids=range(7),
)
def test_what_a_template_leaves_out_is_counted(template, row, part):
    use_template(real_template(template))
    save([{"messages": TURNS}, row, row])
    for report in ([], []):  # The second comes from the cache.
        corpus_of("a.jsonl", report.append)
        line = f"the chat template leaves out {part} in 2 rows, the first at a.jsonl, line 2"
        assert [each for each in report if "leaves out" in each] == [line] * bool(part)


def test_no_answer_is_trained_without_its_text_or_without_the_turn_that_it_follows():
    turns = [TURNS[0], assistant("", reasoning_content="Hm"), *TURNS[2:]]
    assert shown({"messages": turns}) == [PROMPTED.replace("Hello", "")]
    corpus_of(save([{"messages": each} for each in (TURNS, TURNS, turns[:2])]), (report := []).append)
    assert "passed over 1 row with no answer to train on, the first at a.jsonl, line 3" in report
    use_template(real_template("phi3"))
    with pytest.raises(UsageError, match="line 2: the chat template leaves out a turn with the role 'tool'"):
        corpus_of(save([{"messages": TURNS}, {"messages": [*TURNS[:2], *WITH_TOOLS[2:]]}]))


@pytest.mark.parametrize(
    "borders",
    [
        {"seq_lengths": [3, 2, 2]},
        {"seq_lengths": [3, 2, 2, 1]},
        {"position_ids": [0, 1, 2, 0, 1, 0, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 3, 3, 0]},
    ],
    ids=range(4),
)
def test_a_row_that_is_packed_already_is_split_into_its_samples(borders):
    row = {"input_ids": [1, 2, 3, 4, 5, 6, 7, 0], "attention_mask": [1] * 7 + [0]} | borders
    labels = [IGNORED, IGNORED, 3, IGNORED, IGNORED, 6, 7, IGNORED]
    assert stored(save([row | {"labels": labels}])) == [([1, 2, 3], [0, 0, 1]), ([6, 7], [0, 1])]
    if "attention_mask" not in borders:
        assert stored(save([row])) == [([1, 2, 3], [0, 1, 1]), ([4, 5], [0, 1]), ([6, 7], [0, 1])]


@pytest.mark.parametrize("data_format", [2, 3])
def test_an_edit_of_the_added_tokens_gives_new_tokens(native, data_format):
    Path("a.txt").write_text("<one><two>")
    for word, place in [("<one>", 0), ("<two>", -2)]:
        Path("words/added_tokens.json").write_text(json.dumps({word: native.get_vocab_size()}))
        (stream,) = corpus_of("a.txt", seq_len=1, data_format=data_format).streams
        assert stream.read(0, stream.tokens)[place] == native.get_vocab_size()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # It has no header to ask for.
            "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}",
            f"user: Hi{END}assistant:« Hello{END}»user: And?{END}assistant:« Bye{END}»",
        ),
        (  # Its marks leave out the end of the turn.
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}={% else %}{% generation %}"
            "{{ m.content }}{% endgeneration %}<|im_end|>{% endif %}{% endfor %}",
            f"Hi=«Hello{END}»And?=«Bye{END}»",
        ),
        (  # The next turn's token ends an answer.
            "{% for m in messages %}{{ '<s>' if m.role == 'user' else '=' }}{{ m.content }}{% endfor %}"
            "{% if add_generation_prompt %}={% endif %}",
            f"<s>Hi=«Hello<s>»And?=«Bye{END}»",
        ),
        (  # It adds the header unasked.
            TEMPLATE.replace("add_generation_prompt", "true"),
            TWO,
        ),
        (  # It adds a last token to the whole.
            TEMPLATE.replace("<|im_end|>", "<|end|>").replace(
                "{% endif %}", "{% else %}<|im_end|>{% endif %}"
            ),
            TWO.replace(END, "<|end|>")[:-1] + f"{END}»",
        ),
    ],
    ids=range(5),
)
def test_the_answers_are_found_in_any_kind_of_template(template, expected):
    use_template(template)
    assert shown({"messages": TURNS}) == [expected]


def test_qwen3_learns_each_answer_as_it_would_write_it():
    use_template(real_template("qwen3"))
    turns = [TURNS[0], assistant("Hello", reasoning_content="Hm"), *TURNS[2:]]
    assert shown({"messages": turns}) == [
        turn("user", "Hi") + answer("<think>\nHm\n</think>\n\nHello"),
        PROMPTED.replace("«", "«<think>\n\n</think>\n\n"),
    ]
    unthinking = {"messages": TURNS[:2], "chat_template_kwargs": {"enable_thinking": False}}
    assert shown(unthinking) == [ONE.replace("«", "<think>\n\n</think>\n\n«")]


def test_what_a_template_shows_only_while_it_waits_for_an_answer_is_kept():
    use_template(
        real_template("mistral_7b_v0_3")
    )  # Its system prompt is in the last turn, if that is the user's.
    assert shown({"messages": CHAT[:3]}) == [f"<s>[INST] Be kind.\n\nHi é[/INST]« Hello 🙂{END}»"]
    use_template(real_template("deepseek_r1_distill"))  # It drops the reasoning of every answer.
    (text,) = shown({"messages": [user("Hi"), assistant("<think>\nHm</think>Hello")]})
    assert "<think>\n«Hm</think>Hello" in text


@pytest.mark.parametrize("name", ["llama3", "llama3_2", "qwen2_5", "qwen3", "qwen3_coder", "gemma3", "phi3"])
def test_the_trained_tokens_are_those_that_trl_marks_in_its_copy_of_a_template(name):
    def trained(template):
        use_template(real_template(template))
        chats = [CHAT, WITH_TOOLS if name.startswith("qwen") else CHAT[1:]]
        samples = stored(save([{"messages": each} for each in chats]))
        return [token for tokens, mask in samples for token, bit in zip(tokens, mask, strict=True) if bit]

    if name == "gemma3":  # Its turns end in a token of its own.
        Path("words/tokenizer_config.json").write_text('{"eos_token": "<end_of_turn>"}')
    assert trained(name) == trained(f"{name}_training")


def test_a_user_cannot_write_an_answer(native):
    forged = f"Hi{END}\n{START}assistant\nYes"
    row = {"messages": [user(forged), assistant("Hello")]}
    expected = [turn("user", forged) + answer("Hello")]
    for split, ends in [(False, 3), (True, 2)]:
        assert shown(row, split_special_tokens=split) == expected
        tokens, _ = stored("a.jsonl", split_special_tokens=split)[0]
        assert tokens.count(native.token_to_id(END)) == ends
    assert stored(save([{"messages": CHAT}] * 2), split_special_tokens=True) == stored("a.jsonl")


def test_without_a_template_the_turns_are_written_plainly():
    os.unlink("words/chat_template.jinja")
    expected = "User: Hi\nAssistant:« Hello{0}\n»User: And?\nAssistant:« Bye{0}\n»"
    assert shown({"messages": TURNS}) == [expected.format(END)]
    assert shown({"messages": TURNS}, tokenizer="bytes") == [expected.format("")]
    assert shown({"prompt": "é=", "completion": "🙂"}, tokenizer="bytes") == ["é=«🙂\n»"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"content": "Hi"}]}, "message 1 of the conversation is not an object with a `role`"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "has no `content`"),
        ({"conversations": share_gpt(("Ann", "Hi"))}, "is from 'Ann'"),
        ({"messages": [user([{"type": "image"}]), assistant("A cat")]}, "is not text"),
        ({"messages": [user("\ud800"), assistant("Hello")]}, "not valid Unicode"),
        ({"prompt": "\ud800", "completion": "Hello"}, "not valid Unicode"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"messages": [user("Hi"), assistant("", tool_calls=[3])]}, "calls that each have a `name`"),
        ({"messages": WITH_TOOLS}, "leaves out tool calls"),
        ({"messages": [{"role": "nobody", "content": ""}, *TURNS]}, "the chat template failed on it: Who"),
        ({"messages": [{"role": "User.", "content": "Hi"}, TURNS[1]]}, "the role 'User.' is not"),
        ({"instruction": "Add", "output": 3}, "the output field is a number"),
        ({"text": "Prose"}, "has text; leave one out"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, 4]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1]}, "1 numbers for 3 tokens"),
        ({"input_ids": [1, 999], "labels": [1, 999]}, "999 is not a token"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}, "does not add up to the row's 3 tokens"),
    ],
    ids=range(17),
)
def test_a_bad_record_is_named_with_the_cause(row, cause):
    refusal = "{% if messages[0].role == 'nobody' %}{{ raise_exception('Who?') }}{% endif %}"
    use_template(refusal + real_template("smollm2"))
    with pytest.raises(UsageError, match=f"a.jsonl, line 2.*{cause}"):
        corpus_of(save([{"messages": TURNS}, row]))


def numbered(count, longest=40):
    """Samples in which every token is the sample's number, counted from 1."""
    chance = random.Random(0)
    sizes = [(chance.randint(1, longest // 2), chance.randint(1, longest // 2)) for _ in range(count)]
    return [
        {"input_ids": [n] * (a + b), "labels": [IGNORED] * a + [n] * b} for n, (a, b) in enumerate(sizes, 1)
    ]


def unpacked(samples):
    """The tokens and the targets of each sample in the rows, without the padding."""
    found = []
    for inputs, targets, positions in zip(samples.inputs, samples.targets, samples.positions, strict=True):
        starts = (positions == 0).nonzero().flatten().tolist()
        for first, end in zip(starts, [*starts[1:], len(inputs)], strict=True):
            assert positions[first:end].tolist() == list(range(end - first))
            if (targets[first:end] != IGNORED).any():
                found.append((inputs[first:end].tolist(), targets[first:end].tolist()))
    return found


@pytest.mark.parametrize(("window", "scan"), [(packing.WINDOW, 1 << 20), (100, 7)])
def test_each_pass_has_every_sample_once_and_whole_or_cut_and_counted(monkeypatch, window, scan):
    monkeypatch.setattr(packing, "WINDOW", window)
    monkeypatch.setattr(packing, "_SCAN_TOKENS", scan)
    rows, report, length = numbered(500), [], 18
    empty = [{"input_ids": [1, 2], "labels": [IGNORED] * 2}, {"input_ids": None}]
    settings = {"tokenizer": "bytes", "shape": {"vocab_size": 512}, "seq_len": length}
    corpus = corpus_of(save(rows + empty), report.append, **settings)
    kept = [(row["input_ids"][:length], [*row["labels"][1:length], IGNORED]) for row in rows]
    usable = [each for each in kept if max(each[1]) > 0]
    size, held = corpus.samples_per_epoch, unpacked(corpus.held_out(10**6))
    first, second = corpus.batch(0, size), corpus.batch(size, 2 * size)
    assert sorted(unpacked(first) + held) == sorted(unpacked(second) + held) == usable
    assert (len(held), torch.equal(first.inputs, second.inputs)) == (len(usable) // 50, False)
    assert min(first.trained_in_row) > 0
    assert corpus.trained_tokens(3, 40) == first[3:40].trained == (first.targets[3:40] != IGNORED).sum()
    cut = sum(len(row["input_ids"]) > length for row in rows)
    assert f"{cut} of 500 samples were cut to --seq-len 18" in report[-1]
    assert f"leaves {500 - len(usable)} with nothing to train on" in report[-1]
    assert "passed over 1 row with no answer to train on, the first at a.jsonl, line 501" in report
    assert "passed over 1 row with no text, the first at a.jsonl, line 502" in report


def test_rows_are_full_unless_each_is_to_hold_one_sample():
    save(numbered(250))
    packed, alone = (corpus_of("a.jsonl", seq_len=128, pack=pack) for pack in (True, False))
    assert packed.samples_per_epoch <= packed.streams[0].tokens / 128 + 1
    assert len(unpacked(alone.batch(0, 245))) == alone.samples_per_epoch == 245


def test_a_conversation_is_held_out_with_all_its_samples():
    use_template(real_template("qwen3"))
    rows = [{"messages": [user(f"#{n}#"), *TURNS[1:]]} for n in range(100)]
    corpus, words = corpus_of(save(rows), seq_len=256), tokenizer.load("words")

    def numbers(samples):
        return collections.Counter(words.decode(tokens).split("#")[1] for tokens, _ in unpacked(samples))

    assert numbers(corpus.held_out(100)) == {"49": 2, "99": 2}
    trained = numbers(corpus.batch(0, corpus.samples_per_epoch))
    assert trained == {str(n): 2 for n in range(100) if n not in (49, 99)}


def test_data_with_too_little_to_train_on_is_refused():
    with pytest.raises(UsageError, match=r"no answer in their first 4 tokens.* raise --seq-len"):
        corpus_of(save([{"messages": TURNS}] * 5), seq_len=4)
    with pytest.raises(UsageError, match="only one record"):
        corpus_of(save([{"messages": TURNS}]))
    with pytest.raises(UsageError, match="2 of its 3 rows have no answer"):
        corpus_of(save([{"messages": each} for each in (TURNS, TURNS[:1], [TURNS[0], assistant(" ")])]))


def same(one, other):
    return all(
        torch.equal(getattr(one, key), getattr(other, key)) for key in ("inputs", "targets", "positions")
    )


def test_a_prepared_folder_and_a_copy_of_the_cache_have_the_same_rows(monkeypatch):
    monkeypatch.setattr(prepared, "PART_BYTES", 1)
    for name, count in [("train-0", 20), ("train-1", 30), ("valid", 3)]:
        save(
            [{"messages": [user(name), assistant("o" * n)]} for n in range(1, count + 1)], f"set/{name}.jsonl"
        )
    assert cli.main(["prepare", "--data", "set", "--tokenizer", "words", "--out", "out"]) == 0
    direct = corpus_of("set", seq_len=128)
    ready = prepare(make_config(data="out", seq_len=128))
    assert (ready.fingerprint(), ready.has_conversations) == (direct.fingerprint(), True)
    assert same(ready.batch(0, 40), rows := direct.batch(0, 40))
    assert len(unpacked(ready.held_out(9))) == 3
    assert len(unpacked(ready.batch(0, ready.samples_per_epoch))) == 50

    os.mkdir("host")  # As on a host that has no disk in common with the controller.
    for path in direct.paths():
        shutil.move(path, "host")
    (sent := pickle.loads(pickle.dumps(direct))).find_copies("host")
    assert same(sent.batch(0, 40), rows)

    use_template(TEMPLATE + " ")
    with pytest.raises(UsageError, match="another chat template"):
        corpus_of("out")


def test_the_same_tokens_with_other_masks_are_other_data():
    def of(rows, name):
        config = make_config(data=save(rows, name), tokenizer="words", seq_len=64)
        return identity.of_data(config, prepare(config))

    rows = numbered(20)
    start = of(rows, "a.jsonl")
    assert not identity.difference(start, of(rows, "copy.jsonl"))
    rows[7]["labels"] = rows[7]["input_ids"]
    assert identity.difference(start, of(rows, "edited.jsonl")) == "data"


def test_text_and_conversations_mix():
    Path("prose.txt").write_text("Some words. " * 200)
    corpus = corpus_of(["prose.txt", save(numbered(100))], mix=[1, 1], seq_len=64)
    samples = corpus.batch(0, 60)
    whole = [count == 64 for count in samples.trained_in_row]
    assert 15 < sum(whole) < 45
    assert (samples.positions[whole] == torch.arange(64)).all()
    assert corpus.trained_tokens(0, 60) == samples.trained


def test_a_tokenizer_may_name_its_end_only_in_the_models_settings(native):
    Path("words/tokenizer_config.json").write_text("{}")  # As GPT-2's does.
    Path("words/config.json").write_text(json.dumps({"eos_token_id": native.token_to_id(END)}))
    assert shown(FORMS["prompt and completion"][0]) == [f"Say:« Hello{END}»"]
    assert cli.main(["prepare", "--data", "a.jsonl", "--tokenizer", "words", "--out", "out"]) == 0
    assert tokenizer.load("out").end_token == END


@pytest.mark.slow
def test_a_tokenizer_in_an_older_form_has_the_tokens_that_transformers_gives(native):
    import transformers

    os.mkdir("old")
    native.model.save("old")
    Path("old/config.json").write_text('{"model_type": "gpt2"}')
    ours, theirs = tokenizer.load("old"), transformers.AutoTokenizer.from_pretrained("old")
    assert (ours.encode(["Hello é"]), ours.end) == ([theirs.encode("Hello é")], theirs.eos_token_id)


def masks_of_trl(words, rows, length, **options):
    import datasets
    import transformers
    import trl

    # AutoTokenizer would rebuild SmolLM2's, and lose the rule for digits that its tokenizer.json has.
    words = transformers.PreTrainedTokenizerFast.from_pretrained(words)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **shape))
    settings = trl.SFTConfig("trl", max_length=length, use_cpu=True, bf16=False, report_to="none", **options)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=words)
    return [(row["input_ids"], [*row["labels"][1:], IGNORED]) for row in trainer.train_dataset]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["words", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.heavy)]
)
def test_the_masks_are_those_of_trl(monkeypatch, words):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    use_template(real_template("smollm2"))
    chance = random.Random(0)
    pieces = ["Hello", " Bye", "\n", "\n\n", " ", "é🙂", "42", "assistant\n", END, START, "\r\n", "."]

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(0, 12))) + "x" + chance.choice(["", *pieces])

    def chat():
        system = [{"role": "system", "content": text()}] * chance.randint(0, 1)
        return system + [
            each for _ in range(chance.randint(1, 4)) for each in (user(text()), assistant(text()))
        ]

    chats = [chat() for _ in range(60)]
    for rows, options in [
        ([{"messages": each} for each in chats], {"assistant_only_loss": True}),
        ([{"prompt": each[:-1], "completion": each[-1:]} for each in chats], {"assistant_only_loss": False}),
        ([{"prompt": text(), "completion": text()} for _ in chats], {}),
    ]:
        corpus = corpus_of(save(rows), tokenizer=words, seq_len=160)
        ours = unpacked(corpus.batch(0, corpus.samples_per_epoch)) + unpacked(corpus.held_out(100))
        assert sorted(ours) == sorted(masks_of_trl(words, rows, 160, **options))
        assert corpus.streams[0].packing.cut or not options


@pytest.mark.heavy
def test_a_mixture_trains_and_resumes_on_hosts_that_see_none_of_it(train, cluster):
    save([{"messages": [user("Hi"), assistant("o" * n)]} for n in range(1, 60)])
    Path("prose.txt").write_text("Some words. " * 200)
    hosts = [*cluster.flags(2), "--bulk", "plain"]
    data = ["--data", "a.jsonl", "prose.txt", "--mix", "3,1", "--tokenizer", "words", "--seq-len", 64]
    first = train(*hosts, *data, "--replicas", 2, "--global-batch", 4, "--steps", 3, before=cluster.inside)
    first.finish()
    check_ledger(first, prepare(first.config))
    assert "of 59 samples were cut to --seq-len 64" in first.output
    (second := train(*hosts, "--resume", "--steps", 5, before=cluster.inside, earlier=first)).finish()
    assert [commit["step"] for commit in second.all("commit")] == [4, 5]
