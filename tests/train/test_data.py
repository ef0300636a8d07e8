import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from runs import rows_of

from viceroy._base.usage import UsageError
from viceroy.train.data import formats, json_files, prepare
from viceroy.train.data.shuffle import shuffled
from viceroy.train.settings import make_config

DOCUMENTS = ["  The café opened.\n\nIt was busy.", "Then\u2028it closed 🙂", "We left."]
TEXT = "".join(document + "\n" for document in DOCUMENTS)
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=2, write_page_checksum=True)
    return out.getvalue()


def arrow(writer):
    out, table = io.BytesIO(), pyarrow.table({"id": [1, 2, 3], "text": DOCUMENTS})
    with writer(out, table.schema) as batches:
        batches.write_table(table, max_chunksize=2)
    return out.getvalue()


def zstd(content):
    return pyarrow.compress(content.encode() if isinstance(content, str) else content, "zstd", asbytes=True)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def tokens_of(*data, **settings):
    (stream,) = prepare(make_config(data=data, seq_len=1, **settings)).streams
    return stream.read(0, stream.tokens).tolist()


def text_of(*data, **settings):
    return bytes(tokens_of(*data, **settings)).decode()


def cached_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("name", "clean"), [("a.txt", TEXT), ("a.jsonl", JSONL), ("A.JSONL", JSONL), ("a", JSONL)], ids=range(4)
)
def test_a_file_as_people_save_it_gives_the_clean_tokens(name, clean):
    encodings = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
    forms = [clean, *(f"\ufeff{clean}".encode(encoding) for encoding in encodings)]
    forms += [clean.replace("\n", "\r\n"), clean.replace("\n", "\r"), clean[:-1], f"\n \n{clean}\n\t\n"]
    for index, form in enumerate(forms):
        assert text_of(save(f"{index}/{name}", form)) == TEXT
    assert text_of(save(name + ".GZ", gzip.compress(clean.encode("utf-16")))) == TEXT
    assert text_of(save(name + ".zst", zstd(clean[:9]) + zstd(clean[9:]))) == TEXT
    assert text_of(save(name + ".xz", lzma.compress(clean.encode(), preset=0))) == TEXT
    assert text_of(save(name + ".bz2", bz2.compress(clean.encode()))) == TEXT


def test_records_may_have_blank_lines_between_them_and_keys_in_any_case():
    assert text_of(save("a.jsonl", JSONL.replace("\n", "\n\n").replace('"text"', '"TEXT"'))) == TEXT
    assert (
        text_of(
            save("b.jsonl", JSONL.replace("\\n", "\\r\\n").replace('"text"', '"body"')), text_field="body"
        )
        == TEXT
    )
    assert text_of(save("a.parquet", parquet(id=[1, 2, 3], Text=DOCUMENTS))) == TEXT
    assert text_of(save("a.parquet.gz", gzip.compress(parquet(text=DOCUMENTS)))) == TEXT
    assert text_of(save("a.parquet.zst", zstd(parquet(text=DOCUMENTS)))) == TEXT


def test_arrow_and_json_arrays_are_read_and_a_null_is_an_empty_document():
    assert text_of(save("a.arrow", arrow(pyarrow.ipc.new_stream))) == TEXT
    assert text_of(save("a.feather.gz", gzip.compress(arrow(pyarrow.ipc.new_file)))) == TEXT
    assert text_of(save("a.parquet", parquet(text=[None, *DOCUMENTS]))) == TEXT
    assert text_of(save("a.jsonl", JSONL + '{"text": null}')) == TEXT


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.00", "part-00000", "a.txt"])
@pytest.mark.parametrize("chunk", [5, formats.CHUNK_BYTES])
def test_json_is_known_under_any_name(monkeypatch, name, chunk):
    monkeypatch.setattr(formats, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(formats, "_HEAD_CHARACTERS", 24)  # So the first record is longer than what is seen.
    rows = [{"id": [1, {"a": "]"}], "text": text} for text in DOCUMENTS]
    for number, content in enumerate([JSONL, json.dumps(rows), "\n" + json.dumps(rows, indent=1) + "\n"]):
        assert text_of(save(f"{number}/{name}", content)) == TEXT


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1} is an object.', "[1] A note.", "[1, 2] show this.", "[1, 2a] do too.", '["A link"](b)',
        "{{title}}", '"Hello," she said.', 'Send:\n{"a": 1}\nor else\nnothing.',
    ],
)  # fmt: skip
def test_prose_that_resembles_json_is_text(text):
    assert text_of(save("a.txt", text)) == text + "\n"


def test_zstd_is_read_with_its_longest_window():
    data = JSONL.encode()  # As one stored block, in a frame that asks for 2**31 bytes.
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([31 - 10 << 3]) + (len(data) << 3 | 1).to_bytes(3, "little")
    assert text_of(save("a.jsonl.zst", frame + data)) == TEXT


@pytest.mark.parametrize("size", [4, 5, 7])
def test_tokens_do_not_depend_on_where_a_chunk_ends(monkeypatch, size):
    monkeypatch.setattr(formats, "CHUNK_BYTES", size)
    padded = f"\n      \n\n{TEXT}\n        \n\n".replace("\n", "\r\n")
    files = [save("a.txt", padded), save("b.txt", padded.encode("utf-16")), save("c.jsonl", JSONL)]
    assert text_of(*files) == TEXT * 3


BAD_FILES = {
    "empty.txt": (b"", "empty"),
    "blank.jsonl": (b'\n{"text": " "}\n', "empty"),
    "short.txt": (b"a", "needs at least 3"),
    "latin.txt": (b"one\r\ntwo\r\ncaf\xe9\r\n", "line 3: byte 0xe9 is not valid UTF-8"),
    "tokens.bin": (np.arange(500, dtype=np.uint16).tobytes(), "binary"),
    "cut.txt.gz": (gzip.compress(TEXT.encode())[:-12], "cut short"),
    "cut.txt.zst": (zstd(TEXT)[:-5], "cut short"),
    "damaged.zst": (b"\x28\xb5\x2f\xfd" + b"\xff" * 20, "damaged"),
    "unmarked.txt": ("one\ntwo".encode("utf-16-le"), "line 1: .*UTF-16 or UTF-32 with no byte-order mark"),
    "unmarked.jsonl": (JSONL.encode("utf-32-be"), "UTF-16 or UTF-32 with no byte-order mark"),
    "gzip.txt": (gzip.compress(TEXT.encode()), "compressed with gzip; end its name in .gz"),
    "zstd.jsonl": (zstd(JSONL), "compressed with zstd; end its name in .zst"),
    "twice.txt.gz": (gzip.compress(gzip.compress(TEXT.encode())), "once unpacked, is compressed with gzip"),
    "plain.txt.gz": (TEXT.encode(), "Not a gzipped file"),
    "xz.txt": (lzma.compress(TEXT.encode()), "compressed with xz; end its name in .xz"),
    "cut.txt.xz": (lzma.compress(TEXT.encode())[:-20], "cut short"),
    "plain.txt.xz": (TEXT.encode(), "damaged"),
    "cut.txt.bz2": (bz2.compress(TEXT.encode())[:-20], "cut short"),
    "plain.txt.bz2": (TEXT.encode(), "damaged"),
    "broken.jsonl": (b'{"text": "one"}\n\n{"text": "tw\n', "line 3: broken JSON"),
    "indented.json": (b'{\n"text": "one"\n}', "line 1: JSON Lines needs one whole object"),
    "cut.json": (b'[{"text": "one"},\n{"text": "two"}', "record 2: broken JSON"),
    "torn.json": (b'[{"text": "one"},\n{"text": "tw', "record 2: broken JSON"),
    "two.json": (b'[{"text": "one"}]\n[{"text": "two"}]', "goes on after its JSON array"),
    "field.jsonl.00": (b'{"body": "one"}\n', "no field 'text'"),
    "field.txt": (b'{"body": "one"}\n{"body": "two"}\n', "no field 'text'"),
    "indented.txt": (b'{\n  "text": "one"\n}\n', "one whole object"),
    "strings.txt": (b'["one", "two"]', "must hold objects"),
    "ids.txt": (b"[1, 2, 3]\n[4, 5]\n", "must hold objects"),
    "xab": (b'end of a record"}\n' + JSONL.encode(), "line 1: JSON Lines needs"),
    "piece.jsonl.ab": (b"the middle of a long record", "line 1: JSON Lines needs"),
    "table.csv.01": (b"2,two\n", "line 1: no field 'text'"),
    "chat.jsonl": (b'{"messages": [{"role": "user", "content": "Hi"}]}', "1 rows have no answer"),
    "other.jsonl": (b'{"body": "one"}', "no field 'text' .it has 'body'.*--text-field"),
    "twice.jsonl": (b'{"Text": "one", "TEXT": "two"}', "'Text' or 'TEXT'"),
    "number.jsonl": (b'{"text": 12}', "line 1: the text field is a number"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "line 1: .* not valid Unicode"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "nested too deeply"),
    "null.parquet": (parquet(text=[None, None]), "empty"),
    "number.parquet": (parquet(text=[None, None, 3]), "row 3: the text field is a number"),
    "flipped.parquet": (parquet(text=["one", "two"]).replace(b"two", b"tw0"), "not readable.*checksum"),
    "cut.arrow": (arrow(pyarrow.ipc.new_stream)[:-30], "not readable as Arrow"),
    "tail.zst": (zstd(TEXT) + b"not another frame", "damaged"),
    "cut.parquet": (parquet(text=DOCUMENTS)[:-20], "not readable as Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(name):
    content, cause = BAD_FILES[name]
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        text_of(save(name, content))


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_LINE_CHARACTERS", 20)
    with pytest.raises(UsageError, match="line 2: over the limit"):
        text_of(save("a.jsonl", '{"text": "a"}\n{"text": "rather longer"}'))


def test_paths_with_nothing_to_read_are_refused():
    os.mkfifo("pipe")
    os.mkdir("bare")
    causes = {"gone": "does not exist", "*.gone": "No file matches", "pipe": "a pipe", "bare": "no files"}
    for path, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            text_of(save("good.txt", TEXT), path)


def test_folders_and_globs_give_each_of_the_users_files_once_in_order():
    for name in ["d/b.txt", "d/a[1].txt", "d/sub/c.txt", "d/.hidden", "d/.git/config", "d/out/log.txt"]:
        save(name, name)
    save("d/empty.txt", "")
    save("d/earlier/events.jsonl", '{"time": 1, "event": "run_started"}\n')
    os.mkfifo("d/pipe")
    os.symlink("..", "d/sub/loop")
    os.symlink("b.txt", "d/link.txt")
    everything = ["d/a[1].txt", "d/b.txt", "d/sub/c.txt"]
    assert text_of("d", out="d/out").split() == everything
    os.unlink("d/sub/loop")
    assert text_of("d/**", out="d/out").split() == everything
    assert text_of("d/sub", "d/a[1].txt", "d/*.txt").split() == ["d/sub/c.txt", "d/a[1].txt", "d/b.txt"]
    assert text_of("d/.hidden").split() == ["d/.hidden"]


def test_the_default_is_the_standard_library_without_its_tests():
    text = text_of()
    assert "class JSONDecoder" in text
    assert "class TestDecode" not in text
    assert "class ParquetFile" not in text


def test_a_file_is_read_once_and_again_when_it_changes(monkeypatch):
    assert text_of(save("a.txt", "first")) == "first\n"
    with monkeypatch.context() as patch:
        patch.setattr(formats, "convert", None)
        assert text_of("a.txt", seed=1) == "first\n"
    before = os.stat("a.txt")
    os.replace(save("new", "later"), "a.txt")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of("a.txt") == "later\n"


def test_old_tokens_are_evicted_unless_a_run_uses_them():
    def another_run(text):
        save("a.txt", text)
        program = (
            "from viceroy.train import config as c, data; data.prepare(c.Config(data=('a.txt',), seq_len=1))"
        )
        subprocess.run([sys.executable, "-c", program], check=True)

    ours = prepare(make_config(data=save("a.txt", "ours"), seq_len=1))
    another_run("second")
    another_run("the third")
    assert sorted(path.read_bytes()[:4] for path in cached_files()) == [b"ours", b"the "]
    assert ours.samples(0, 1).shape == (1, 2)


def test_a_damaged_cache_is_made_again():
    text_of(save("a.txt", TEXT))
    os.truncate(cached_files()[0], 20)
    assert text_of("a.txt") == TEXT


def test_an_interrupt_leaves_nothing(monkeypatch):
    def interrupted(file, output, *rest):
        output.add_text([TEXT], file.name)
        raise KeyboardInterrupt

    monkeypatch.setattr(formats, "convert", interrupted)
    with pytest.raises(KeyboardInterrupt):
        text_of(save("a.txt", TEXT))
    assert not cached_files()


def test_of_two_runs_that_prepare_at_once_both_succeed(monkeypatch):
    convert = formats.convert

    def overtaken(*arguments):
        monkeypatch.setattr(formats, "convert", convert)
        assert text_of("a.txt") == TEXT
        formats.convert(*arguments)

    monkeypatch.setattr(formats, "convert", overtaken)
    assert text_of(save("a.txt", TEXT)) == TEXT
    assert len(cached_files()) == 1


def test_an_unusable_cache_folder_falls_back_to_a_temporary_one(monkeypatch, tmp_path):
    save("cache", "a file, so no folder can be made here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert text_of(save("a.txt", TEXT)) == TEXT


@pytest.mark.parametrize("count", [2, 3, 99, 151, 1000])
def test_each_pass_has_every_training_sample_once_and_no_held_out_one(count):
    lines = [f"{number:07}\n" for number in range(count + 1)]
    corpus = prepare(make_config(data=save("a.txt", "".join(lines)), seq_len=8))

    def numbers(samples):
        assert (samples.dtype, samples.shape[1]) == (np.int64, 9)
        return [int(bytes(row[:7].tolist())) for row in samples]

    size, held = corpus.streams[0].train_samples, numbers(rows_of(corpus.held_out(10**6)).numpy())
    first, second = (
        numbers(corpus.samples(0, size)),
        numbers(corpus.samples(size, 2 * size)),
    )
    assert held
    assert sorted(first + held) == sorted(second + held) == list(range(count))
    assert size < 3 or first != second
    assert count < 1000 or [number // 250 for number in numbers(rows_of(corpus.held_out(4)).numpy())] == [
        0,
        1,
        2,
        3,
    ]


def test_samples_depend_only_on_the_seed_and_the_position():
    save("a.txt", random.Random(0).randbytes(5000).hex())
    corpus, other = (prepare(make_config(data="a.txt", seed=seed)) for seed in (0, 1))
    whole = corpus.samples(100, 400)
    handle = pickle.dumps(corpus)
    assert len(handle) < 1000
    assert np.array_equal(pickle.loads(handle).samples(150, 160), whole[50:60])
    assert not np.array_equal(other.samples(100, 400), whole)
    assert np.array_equal(rows_of(other.held_out(8)), rows_of(corpus.held_out(8)))


def test_neighbours_in_the_stream_come_from_all_over_a_huge_corpus():
    count = 10**12
    places = np.array([shuffled(position, count, seed=0) for position in range(4000)]) / count
    assert np.histogram(places, bins=10, range=(0, 1))[0].min() > 320
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.06
