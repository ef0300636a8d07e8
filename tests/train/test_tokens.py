"""Tokenizers, ready shards, mixtures and `viceroy prepare`."""

import collections
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from runs import command

from viceroy._base.usage import UsageError
from viceroy.train.data import formats, prepare, prepared, tokenizer, writers
from viceroy.train.settings import make_config

DOCUMENTS = ["The café opened.\n\nIt was busy, and said <end>.", "Then it closed 🙂", "We left.\nAll of us."]


@pytest.fixture(autouse=True)
def native(tmp_path, monkeypatch):
    """A tokenizer in words/, which puts a token before each document."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = made.pre_tokenizer.alphabet()
    made.train_from_iterator(
        DOCUMENTS,
        tokenizers.trainers.BpeTrainer(
            vocab_size=300,
            special_tokens=["<start>", "<end>"],
            initial_alphabet=alphabet,
            show_progress=False,
        ),
    )
    made.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", None, [("<start>", 0)])
    os.mkdir("words")
    made.save("words/tokenizer.json")
    Path("words/tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}', "utf-8-sig")
    return made


def tokens_of(*data, **settings):
    (stream,) = prepare(make_config(data=data, seq_len=1, **settings)).streams
    return stream.read(0, stream.tokens).tolist()


def save_documents(folder="text"):
    os.mkdir(folder)
    for number, text in enumerate(DOCUMENTS):
        Path(folder, f"{number}.txt").write_text(text.replace("\n", "\r\n") + "\r\n", "utf-16")
    return folder


def megatron(prefix, sequences, dtype, code):
    lengths = np.array([len(each) for each in sequences], "<i4")
    places = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    documents = np.arange(len(sequences) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + places.tobytes() + documents.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")


@pytest.mark.parametrize("block", [writers.BLOCK_BYTES, 16])
@pytest.mark.parametrize("split", [False, True])
def test_each_document_is_tokenised_as_a_whole_and_ended_once(native, monkeypatch, block, split):
    native.encode_special_tokens = split
    monkeypatch.setattr(writers, "BLOCK_BYTES", block)
    expected = [token for text in DOCUMENTS for token in [*native.encode(text).ids, 1]]
    assert (expected.count(0), expected.count(1)) == (3, 3 if split else 4)
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ["", *DOCUMENTS]))
    settings = {"tokenizer": "words", "split_special_tokens": split}
    assert tokens_of(save_documents(), **settings) == expected
    assert tokens_of("a.jsonl", **settings | {"tokenizer": "words/tokenizer.json"}) == expected
    assert tokens_of("a.jsonl", **settings, end_token="<start>") == [
        token for text in DOCUMENTS for token in [*native.encode(text).ids, 0]
    ]


def test_a_document_that_has_its_first_and_last_token_gets_no_second(native):
    Path("a.txt").write_text("<start>We left.<end>\n")
    assert tokens_of("a.txt", tokenizer="words") == [*native.encode("We left.").ids, 1]


@pytest.mark.parametrize("kind", ["normalizer", "pre_tokenizer"])
def test_blocks_leave_no_trace_where_a_tokenizer_marks_the_beginning(monkeypatch, kind):
    monkeypatch.setattr(writers, "BLOCK_BYTES", 24)
    text = "We left.\nAll of us.\n" * 9 + "x<end>" * 30 + "."
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "normalizer":  # As in Llama 2.
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        made.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=["<end>"], show_progress=False)
    made.train_from_iterator([*text.split("\n"), "\n"], trainer)
    made.save("words/tokenizer.json")
    Path("a.txt").write_text(text)
    assert tokens_of("a.txt", tokenizer="words") == [*made.encode(text).ids, 0]


def test_text_with_no_spaces_is_cut_between_characters(native, monkeypatch):
    monkeypatch.setattr(writers, "BLOCK_BYTES", 10)
    Path("a.txt").write_text("🙂é" * 20)
    native.decoder = tokenizers.decoders.ByteLevel()
    assert native.decode(tokens_of("a.txt", tokenizer="words")) == "🙂é" * 20


def test_a_tokenizer_that_cannot_serve_is_named():
    os.mkdir("bare")
    Path("bare/other.json").write_text('{"model": 3}')
    os.link("words/tokenizer.json", "bare/endless.json")
    for settings, cause in [
        ({"tokenizer": "bare"}, "no tokenizer.json"),
        ({"tokenizer": "nowhere"}, "neither a folder nor"),
        ({"tokenizer": "n" * 300}, "neither a folder nor"),
        ({"tokenizer": "~nobody-at-all"}, "neither a folder nor"),
        ({"tokenizer": "bare/other.json"}, "is not a tokenizer"),
        ({"tokenizer": "bare/endless.json"}, "--end-token"),
        ({"tokenizer": "words", "end_token": "<eod>"}, "no token '<eod>'"),
        ({"tokenizer": "words", "shape": {"vocab_size": 256}}, "the model only 256"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_config(**settings)


def test_ready_shards_are_read_end_to_end_in_any_width():
    os.mkdir("shards")
    np.save("shards/a.npy", np.arange(0, 10, dtype=">u2"))
    np.save("shards/b.npy", np.arange(10, 22, dtype="i8").reshape(3, 4))
    np.save("shards/c.npy", np.arange(0))
    megatron("shards/d", [range(22, 25), range(25, 30)], "<u2", 8)
    megatron("shards/e", [range(30, 41)], "<i4", 4)
    assert tokens_of("shards") == list(range(41))
    assert tokens_of("shards/d") == tokens_of("shards/d.bin") == list(range(22, 30))
    for row in prepare(make_config(data="shards", seq_len=7)).samples(0, 8):
        assert row.tolist() == list(range(row[0], row[0] + 8))


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "header"),
    [
        ("<u2", 50_304, []), ("<u4", 50_304, []), ("<i8", 50_304, []), ("<u4", 128_256, []),
        ("<u2", 128_256, [20240520, 1]), ("<u4", 50_304, [20240801, 7]),
    ],
)  # fmt: skip
def test_a_lone_bin_is_read_at_its_own_width(dtype, vocabulary, header):
    tokens = np.random.default_rng(0).integers(50_000, size=400)
    head = np.array([*header, 400, *[0] * 253] if header else [], "<i4")
    Path("a.bin").write_bytes(head.tobytes() + tokens.astype(dtype).tobytes())
    assert tokens_of("a.bin", shape={"vocab_size": vocabulary}) == tokens.tolist()


def test_tokens_that_are_not_the_tokenizers_are_refused():
    np.save("other.npy", np.arange(2000))
    Path("text.bin").write_text("Letters only. " * 20)
    wide = {"shape": {"vocab_size": 50_000}}
    with pytest.raises(UsageError, match="token 1999, and the vocabulary has 300"):
        tokens_of("other.npy", tokenizer="words", **wide)
    with pytest.raises(UsageError, match="the other data is read as bytes"):
        tokens_of("other.npy", save_documents(), mix=[1, 1], **wide)
    with pytest.raises(UsageError, match="at no width"):
        tokens_of("text.bin", **wide)


def test_bad_shards_are_named_with_the_cause():
    np.save("floats.npy", np.zeros(9))
    np.save("objects.npy", np.array([{}], object))
    np.save("columns.npy", np.asfortranarray(np.zeros((3, 3), int)))
    np.save("large.npy", np.array([1, 2, 256]))
    np.save("negative.npy", np.array([1, 2, -100], "i2"))
    np.save("cut.npy", np.arange(9))
    os.truncate("cut.npy", 150)
    np.arange(9).tofile("raw.npy")
    for name in ("short", "torn", "lone"):
        megatron(name, [range(9)], "<i4", 4)
    os.truncate("short.bin", 30)
    os.truncate("torn.idx", 36)
    os.unlink("lone.bin")
    causes = {
        "floats.npy": "holds float64", "objects.npy": "holds object", "columns.npy": "by columns",
        "large.npy": "token 256.*--tokenizer", "negative.npy": "token -100", "cut.npy": "150 bytes",
        "raw.npy": "no NumPy header", "short": "30 bytes", "torn": "cut short", "lone": "lone.bin: No such",
    }  # fmt: skip
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            tokens_of(name)
    with pytest.raises(UsageError, match=r"holds tokens and .* text"):
        tokens_of("large.npy", save_documents())


def test_a_trillion_tokens_are_not_read_to_start():
    for number in range(100):  # The files are sparse.
        np.lib.format.open_memmap(f"{number}.npy", "w+", "u2", (10**10,))
    corpus = prepare(make_config(data="*.npy", seq_len=8192))
    assert corpus.fingerprint().startswith(f"{10**12}-")
    assert corpus.samples(10**8, 10**8 + 4).shape == (4, 8193)


def test_a_mixture_has_exact_shares_and_each_source_its_own_passes():
    np.save("few.npy", np.arange(101))
    np.save("many.npy", 1000 + np.arange(20_001))
    settings = {"data": ["few.npy", "many.npy"], "seq_len": 1, "shape": {"vocab_size": 30_000}}
    corpus = prepare(make_config(**settings, mix=[98, 402]))
    firsts = corpus.samples(0, 20_000)[:, 0]
    counts = collections.Counter(firsts.tolist())
    assert [n for token, n in counts.items() if token < 1000] == [40] * 98
    assert [n for token, n in counts.items() if token >= 1000] == [1] * 16_080
    assert 20 < (firsts[:200] < 1000).sum() < 60
    assert not counts.keys() & set(corpus.held_out(100).inputs[:, 0].tolist())
    assert corpus.fingerprint() != prepare(make_config(**settings, mix=[1, 1])).fingerprint()
    with pytest.raises(UsageError, match="1 weights for 2"):
        make_config(**settings, mix=[1])


def test_prepare_goes_on_where_it_was_stopped(monkeypatch):
    monkeypatch.setattr(prepared, "PART_BYTES", 1)
    arguments = Path("out"), [save_documents()], "text", tokenizer.load("words"), ""
    convert = formats.convert

    def interrupted(file, *rest):
        convert(file, *rest)
        if not file.path.endswith("0.txt"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(formats, "convert", interrupted)
        with pytest.raises(KeyboardInterrupt):
            prepared.write_folder(*arguments, jobs=1)
    with pytest.raises(UsageError, match="not complete"):
        tokens_of("out")
    shards, kept = prepared.write_folder(*arguments, jobs=3)
    assert (len(shards), kept) == (3, 1)
    expected = tokens_of("text", tokenizer="words")
    assert tokens_of("out") == np.concatenate([np.load(path) for path in shards]).tolist() == expected
    with pytest.raises(UsageError, match="another tokenizer"):
        tokens_of("out", tokenizer="bytes")


def test_the_prepare_command_overwrites_nothing():
    flags = ["prepare", "--data", save_documents(), "--tokenizer", "words", "--out"]
    assert "1 shard" in command(*flags, "out").stdout
    assert tokens_of("out") == tokens_of("text", tokenizer="words")
    assert "not empty" in command(*flags, "words").stderr
    Path("text/new.txt").write_text("More.")
    refused = command(*flags, "out")
    assert (refused.returncode, "other files" in refused.stderr) == (2, True)
