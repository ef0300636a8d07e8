"""Files as they come: tables, archives, columns of tokens, URLs and the hub."""

import csv
import functools
import gzip
import hashlib
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlparse

import fsspec
import huggingface_hub
import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
from safetensors.torch import save_file

from viceroy import cli
from viceroy._base import urls
from viceroy._base.usage import UsageError
from viceroy.runlog import events, writer
from viceroy.train import identity
from viceroy.train.data import prepare, remote, tokenizer
from viceroy.train.hub import description
from viceroy.train.models.llama import Llama, OwnLlama
from viceroy.train.settings import from_flags, make_config

DOCUMENTS = ['She said "no", twice; then\tleft.\n\nThe end.', "007", "NA", "Café 🙂"]
TEXT = "".join(each + "\n" for each in DOCUMENTS)
JSONL = "".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def tokens_of(*data, tell=lambda line: None, **settings):
    (stream,) = prepare(make_config(data=data, seq_len=1, **settings), tell).streams
    return stream.read(0, stream.tokens).tolist()


def text_of(*data, **settings):
    return bytes(tokens_of(*data, **settings)).decode()


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(DOCUMENTS)])
    return out.getvalue()


TABLES = {
    "plain.csv": table(),
    "plain.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "announced.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "Our texts,\nMade today,\n\n" + table(),
    "header.csv": table(("", "Text ")),
    "spaced.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "wide.csv": table(lineterminator=",,\r\n"),
    "gaps.csv": table().replace("2,NA", "\r\n,\r\n2,NA") + "\r\n\x1a",
    "joined.csv": table().replace("2,NA", "\ufeffid,text\r\n2,NA"),
    "excel.csv": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_cells_as_they_were_typed(name):
    assert text_of(save(name, TABLES[name])) == TEXT


def test_what_looks_like_noise_may_be_the_text():
    text = " a\xa0b\t\x1b[32m \nc"
    assert text_of(save("a.csv", f'id,text\n1,"{text}"\n2, d')) == f"{text}\n d\n"
    assert text_of(save("a.jsonl", json.dumps({"text": text}))) == f"{text}\n"


def archive(members, mode="w"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as tar:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def samples(**members):
    return [
        (f"./set/{number:03}.{extension}", make(text))
        for number, text in enumerate(DOCUMENTS)
        for extension, make in members.items()
    ]


def test_webdataset_gives_the_text_of_each_sample():
    captions = samples(jpg=lambda _: b"\xff\xd8\0", json=lambda _: '{"text": "other"}', txt=str)
    assert text_of(save("a.tar", archive([("._000.txt", b"\0"), *captions]))) == TEXT
    assert (
        text_of(save("b.tgz", archive(samples(json=lambda text: json.dumps({"text": text})), "w:gz"))) == TEXT
    )
    translated = samples(**{"de.txt": str.upper, "en.txt": str})
    assert text_of(save("c.tar.bz2", archive(translated, "w:bz2")), text_field="en") == TEXT
    assert text_of(save("d.tar", archive((f"v1.{n}.txt", text) for n, text in enumerate(DOCUMENTS)))) == TEXT


WHOLE = archive(samples(txt=str))
BAD_FILES = {
    "cut.csv": ('id,text\n1,one\n2,"two\nand', "line 3: broken CSV .unexpected end"),
    "quote.tsv": ('id\ttext\n1\t"No," she said\n', "line 2: broken CSV"),
    "comma.csv": ("id,text\n1,one\n2,two, three\n", "line 3: 3 cells, and the header has 2"),
    "short.csv": ('id,text\n1,"one\nmore"\n2\n', "line 4: 1 cell"),
    "other.csv": ("id;body\n1;one\n", "line 1: no field 'text' .it has 'id', 'body'"),
    "kinds.csv": (
        "id,type,content\n1,text,Hello\n2,text,Good day\n",
        "line 1: no field 'text'.*--text-field",
    ),
    "indexed.csv": (",type,content\n0,text,Hello\n1,text,Good day\n", "line 1: no field 'text'"),
    "words.csv": ("word\nsome\ntext\nmore\nwords\n", "line 1: no field 'text'"),
    "commas.csv": ("id;body\n1;code, text\n2;this, that\n", "line 1: no field 'text'"),
    "groups.csv": ("About,,Values\nid,text,score\n1,one,2\n", "If line 2 is the header, remove those above"),
    "twice.csv": ("text,text\none,two\n", "could be 'text' or 'text'"),
    "latin.csv": (b"text\ncaf\xe9\n", "line 2: byte 0xe9"),
    "header.csv": ("id,text\n", "is empty"),
    "gaps.csv": ("id,text\n1,\n2,two\n3, \n", "2 of its 3 rows have no text, the first at gaps.csv, line 2"),
    "gaps.jsonl": ('{"text": "one"}\n{"text": null}\n{"text": NaN}', "2 of its 3 rows have no text"),
    "fields.jsonl": ('{"text": "one"}\n{"body": "two"}\n{"body": "three"}', "line 2: no field 'text'"),
    "fenced.csv": ("```csv\nid,text\n1,one\n```", "line 4: 1 cell"),
    "fenced.jsonl": (f"```json\n{JSONL}```", "line 1: JSON Lines needs one whole object"),
    "comment.json": ('[\n// Texts\n{"text": "one"}]', "record 1: a JSON array must hold objects"),
    "comma.jsonl": ('{"text": "one"},\n', "line 1: broken JSON .Extra data"),
    "nul.csv": ("id,text\n1,one\0\n", "line 2: a NUL byte"),
    "cut.tar": (WHOLE[:1540], "001.txt: the tar archive is cut short"),
    "between.tar": (WHOLE[:2048], "001.txt: the tar archive is cut short"),
    "header.tar": (WHOLE[:1024] + b"x" + WHOLE[1025:], "000.txt: the tar archive is cut short or damaged"),
    "checksum.tar.gz": (gzip.compress(WHOLE)[:-8] + bytes(8), "is damaged"),
    "json.tar": (archive([("7.json", "{")]), "member 7.json: broken JSON"),
    "pictures.tar": (archive([("7.jpg", b"\xff")]), "sample 7: no field 'text' .it has 'jpg'"),
    "ids.jsonl": ('{"input_ids": [1, 2.5]}', "line 1: `input_ids` is not a list of whole numbers"),
    "negative.jsonl": ('{"input_ids": [1, -100]}', "line 1: -100 is not a token"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_place_and_the_cause(name):
    content, cause = BAD_FILES[name]
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        text_of(save(name, content))


def test_rows_with_no_text_are_counted_from_the_cache_too(capsys):
    save("a.jsonl", JSONL + '{"text": null}\n{"text": " "}\n{"id": 3}\n')
    line = "passed over 3 rows with no text, the first at a.jsonl, line 5"
    for report in ([], []):
        assert text_of("a.jsonl", tell=report.append) == TEXT
        assert report[-1] == line
    assert cli.main(["prepare", "--data", "a.jsonl", "--out", "tokens"]) == 0
    assert line in capsys.readouterr().err


def test_a_released_run_keeps_a_file_that_is_mostly_empty():
    assert text_of(save("a.jsonl", '{"text": ""}\n' * 9 + JSONL), data_format=1) == TEXT


def test_a_column_of_input_ids_is_one_sequence_without_its_padding():
    rows = [
        {"input_ids": [70_000, 2, 0], "attention_mask": [1, 1, 0]},
        {"input_ids": [0, 4, 5], "attention_mask": [0, 1, 1]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    np.save(array := io.BytesIO(), np.array([70_000, 2, 4, 5]))
    files = [
        "a.parquet",
        save("a.json", json.dumps(rows)),
        save("a.tar", archive([("0.npy", array.getvalue())])),
    ]
    files += [save("a.csv", 'input_ids\n"[70000, 2]"\n"[4, 5]"')]
    assert cli.main(["prepare", "--data", "a.parquet", "--out", "tokens"]) == 0
    for name in [*files, "tokens"]:
        assert tokens_of(name, shape={"vocab_size": 70_016}) == [70_000, 2, 4, 5]
    assert not prepare(make_config(data="tokens", seq_len=1)).streams[0].of_bytes
    assert text_of(save("both.jsonl", '{"text": "one", "input_ids": [9]}')) == "one\n"


@pytest.mark.slow
def test_a_folder_from_save_to_disk_has_its_splits():
    import datasets

    splits = {"train": DOCUMENTS, "validation": ["Held out"], "test": ["Unseen"]}
    whole = datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()})
    whole.save_to_disk("set", num_shards={"train": 3})
    assert text_of("set") == text_of("set/train") == TEXT
    assert bytes(prepare(make_config(data="set", seq_len=8)).held_out(1).inputs[0].tolist()) == b"Held out"


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def copyfile(self, source, target):
        self.server.downloads.append(self.path)
        super().copyfile(source, target)


@pytest.fixture
def serve():
    servers = []

    def start(handler):
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        server.downloads, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def anew(*data, **settings):
    """As another process would read it."""
    remote._fetch.cache_clear()
    return text_of(*data, **settings)


def test_a_url_is_downloaded_once_and_again_when_it_changes(serve):
    save("site/a b.jsonl.gz", gzip.compress(JSONL.encode()))
    save("site/broken.jsonl", JSONL + "{")
    server = serve(functools.partial(Files, directory="site"))
    url, report = f"{server.url}/a%20b.jsonl.gz?key=1", []
    assert anew(url) == anew(url) == TEXT
    assert len(server.downloads) == 1
    save("site/a b.jsonl.gz", gzip.compress(b'{"text": "Other"}'))
    assert anew(url) == anew(f"{server.url}/*.gz") == "Other\n"
    with pytest.raises(UsageError, match=f"{server.url}/broken.jsonl, line 5"):
        anew(f"{server.url}/broken.jsonl")
    with pytest.raises(UsageError, match=f"Cannot read {server.url}/gone.txt: 404"):
        anew(f"{server.url}/gone.txt")
    server.shutdown()
    server.server_close()
    assert anew(url, tell=report.append) == "Other\n"
    assert report[0].startswith("using the earlier download")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:se@cret@host:8/a@b.txt?sig=secret", "https://host:8/a@b.txt"),
        ("https://secret@host/a", "https://host/a"),
        ("https://me:se?cret@host/a", "https://host/a"),
        ("https://host:8?mail=a@b&sig=secret", "https://host:8"),
        ("s3://key:se/cret@bucket/part-?.txt", "s3://bucket/part-?.txt"),
        ("postgresql://host/runs?password=secret", "postgresql://host/runs"),
        ("zip://*.txt::https://me:secret@[::1]:8/a.zip?secret", "zip://*.txt::https://[::1]:8/a.zip"),
        *((each, each) for each in ["hf://datasets/a/b@v1/?/lang=en/*", "abfs://box@account/a", "a@b/c?d=e"]),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert urls.public(url) == urls.public(logged := urls.for_log(url)) == shown
    assert urls.scrubbed(f"No answer from '{url}'.") == f"No answer from '{shown}'."
    assert (urls.for_log(logged), urls.key_of(logged)) == (logged, urls.key_of(url))


def test_a_urls_secrets_are_neither_shown_nor_logged_and_a_resume_needs_none(serve, tmp_path):
    save("site/a.jsonl", JSONL + "{}")
    save("site/broken.jsonl", "{")
    save("site/empty.txt", " ")
    server, report = serve(functools.partial(Files, directory="site")), []
    private = server.url.replace("//", "//me:a@hunter2@") + "/{}?key=hunter2"
    for name in ("broken.jsonl", "gone.txt", "empty.txt"):
        with pytest.raises(UsageError, match=f"{server.url}/{name}") as caught:
            anew(private.format(name))
        assert "hunter2" not in str(caught.value)
    url = private.format("a.jsonl")
    assert anew(url, tell=report.append) == TEXT
    assert report[0] == f"training on: {server.url}/a.jsonl"
    logged = make_config(data=url).as_dict()
    (found,) = identity.whereabouts({"config": logged, "directory": str(tmp_path)}, {"out": Path("run")})
    save("site/a.jsonl", '{"text": "Please log in"}')
    assert anew(*found["data"], tell=report.append) == TEXT
    assert "hunter2" not in str([logged, report])
    assert not any(b"hunter2" in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())
    shutil.rmtree("cache")
    with pytest.raises(UsageError, match="give the whole URL with --data"):
        anew(*found["data"])


def test_a_url_that_is_signed_anew_keeps_its_download_and_its_tokens(serve):
    save("site/a.jsonl", JSONL)
    server = serve(functools.partial(Files, directory="site"))
    for query in ("X-Amz-Date=1&X-Amz-Signature=a", "X-Amz-Date=2&X-Amz-Signature=b", "se=3&sp=r&sig=c"):
        assert anew(f"{server.url}/a.jsonl?id=1&{query}") == TEXT
    assert len(server.downloads) == len([*Path("cache").rglob("*.tokens")]) == 1
    assert anew(f"{server.url}/a.jsonl?id=2&sig=c") == TEXT
    assert len(server.downloads) == 2


def started(out, *flags):
    """As a new process would start or resume that run. Returns its settings, which are then in its log."""
    remote._fetch.cache_clear()
    tokenizer._load.cache_clear()
    config = from_flags(
        cli._parser().parse_args(["train", "--out", out, "--seq-len", "1", "--resume", *flags])
    )
    Path(out).mkdir(exist_ok=True)
    writer.append(Path(out), events.RunStarted(config=config.as_dict(), launcher="local"))
    return config


def read_by(config):
    (stream,) = prepare(config).streams
    return bytes(stream.read(0, stream.tokens).tolist()).decode()


def test_a_run_keeps_its_download_when_the_url_changes(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{url}/a.txt": b"one", f"{url}/b.txt": b"two"})
    assert read_by(started("first", "--data", url)) == "one\ntwo\n"
    store.pipe(f"{url}/a.txt", b"new")
    assert read_by(started("first")) == "one\ntwo\n"
    assert read_by(started("second", "--data", url)) == "new\ntwo\n"
    store.rm(f"{url}/b.txt")
    assert read_by(started("third", "--data", url)) == "new\n"
    assert read_by(started("first", "--data", url)) == "one\ntwo\n"
    assert read_by(started("second")) == "new\ntwo\n"


def test_a_run_keeps_the_commits_of_its_dataset_and_its_tokenizer(monkeypatch):
    def snapshot_download(name, revision, **options):
        return f"snapshots/{revision or hub.sha}"

    def load_dataset(name, config, revision):
        path = os.path.abspath(f"{revision or hub.sha}.txt")
        return {"train": SimpleNamespace(cache_files=[{"filename": path}])}

    for commit in ("old", "new"):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({commit: 0, "end": 1}, "end"))
        save(f"snapshots/{commit}/tokenizer.json", words.to_str())
        save(f"{commit}.txt", commit)
    hub = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, **options: hub)
    flags = ["--data", "owner/set", "--tokenizer", "owner/words", "--end-token", "end"]
    for newest, out, given, read in [
        ("old", "first", flags, "old"),
        ("new", "first", [], "old"),
        ("new", "first", flags, "old"),
        ("new", "second", flags, "new"),
    ]:
        hub.sha = newest
        config = started(out, *given)
        assert Path(remote.fetch("owner/set", config.pins).files[0].path).read_text() == read
        assert tokenizer.of(config).token(0) == read


def test_a_run_on_our_own_llama_keeps_the_commit_of_its_model(monkeypatch):
    def snapshot_download(name, revision, **options):
        return f"snapshots/{revision or newest}"

    shape = make_config().shape
    for value, commit in enumerate(("old", "new")):
        save(f"snapshots/{commit}/config.json", json.dumps(description(shape, 1)))
        weights = {
            name: torch.full(each.shape, float(value)) for name, each in Llama(shape).state_dict().items()
        }
        save_file(weights, f"snapshots/{commit}/model.safetensors")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    newest = "old"
    started("run", "--model", "owner/llama", "--tokenizer", "bytes")
    newest = "new"
    with torch.device("meta"):
        model = OwnLlama(started("run"))
    model.load(torch.device("cpu"), blank=False)
    assert not any(weight.any() for weight in model.module.parameters())


def test_a_store_takes_every_wildcard(tmp_path):
    url = f"memory://{tmp_path.name}"
    for name in ("part-0", "part-1", "part-22", "notes[1]"):
        fsspec.filesystem("memory").pipe(f"{url}/{name}.txt", name.encode())
    assert text_of(f"{url}/part-?.txt") == text_of(f"{url}/part-[01].txt") == "part-0\npart-1\n"
    assert text_of(f"{url}/notes[1].txt") == "notes[1]\n"


def test_a_download_that_is_cut_short_is_refused(serve):
    class Cutting(Files):
        def copyfile(self, source, target):
            target.write(source.read(9))

    save("site/a.txt", TEXT)
    with pytest.raises(UsageError, match=r"Cannot read .*a\.txt: .*not completed"):
        anew(serve(functools.partial(Cutting, directory="site")).url + "/a.txt")


def test_a_folder_in_a_store_is_read_as_one_here_and_found_again_on_a_resume(tmp_path):
    url, report = f"memory://{tmp_path.name}/set", []
    files = {"train/a.jsonl": JSONL, "test/a.jsonl": '{"text": "No"}', "README.md": "About", ".hidden": "No"}
    for name, content in files.items():
        fsspec.filesystem("memory").pipe(f"{url}/{name}", content.encode())
    assert text_of(url, tell=report.append) == TEXT
    assert report[0] == f"training on: train/a.jsonl of {url}"
    config = {"data": [url, "owner/name"], "model": "tiny", "tokenizer": "bytes", "out": "run"}
    found = identity.whereabouts({"config": config, "directory": str(tmp_path)}, {"out": Path("run")})
    assert list(found) == [{"data": config["data"]}]


def test_a_mistyped_path_is_not_sent_to_the_hub():
    os.mkdir("data")
    names = ["data/corpus", "sets/train.jsonl", "sets/a.txt.gz", "sets/train.bin", "./a/b", "a/b/c", "corpus"]
    assert not any(map(remote.is_remote, names))
    assert all(map(remote.is_remote, ["owner/set-1.0", "owner/set@v2:en", "owner/set:default:train_sft"]))


COMMIT = "c0" * 20
CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: a.jsonl}, {split: validation, path: b.jsonl},
                                      {split: test, path: c.jsonl}]}
- {config_name: two, data_files: [{split: train_sft, path: b.jsonl}, {split: train_gen, path: c.jsonl}]}
---
"""
REPOSITORY = {
    "README.md": CARD,
    "a.jsonl": JSONL,
    "b.jsonl": '{"text": "Held"}',
    "c.jsonl": '{"text": "Test"}',
}


class Hub(Files):
    """The calls of `huggingface_hub` that `datasets` makes for one repository, owner/set."""

    def reply(self, status, body, **headers):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        hashes = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in REPOSITORY.items()}
        entries = [
            {"type": "file", "path": n, "size": len(t), "oid": hashes[n]} for n, t in REPOSITORY.items()
        ]
        if "/datasets/owner/set" not in path:
            self.reply(404, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        elif "/paths-info/" in path:
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            asked = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
            self.reply(200, [entry for entry in entries if entry["path"] in asked])
        elif "/tree/" in path and path.endswith((COMMIT, "main")):
            self.reply(200, entries)
        elif path.startswith("/api/") and "/tree/" not in path:
            self.reply(
                200, {"id": "owner/set", "sha": COMMIT, "siblings": [{"rfilename": n} for n in REPOSITORY]}
            )
        elif "/resolve/" in path and (name := path.rpartition("/")[2]) in REPOSITORY:
            self.reply(200, REPOSITORY[name], ETag=f'"{hashes[name]}"')
        else:
            self.reply(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")

    do_HEAD = do_POST = do_GET


READ = """
import json, sys, datasets
from viceroy._base.usage import UsageError
from viceroy.train.data import prepare, remote
from viceroy.train.settings import make_config
datasets.config.USE_PARQUET_EXPORT = False  # That is another server.
for name in sys.argv[1:]:
    try:
        config = make_config(data=name, seq_len=1, pins=tuple(remote.new_pins([name])))
        (stream,) = prepare(config, (report := []).append).streams
        print(json.dumps([bytes(stream.read(0, stream.tokens).tolist()).decode(), report]))
    except UsageError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_a_dataset_is_read_by_its_name_on_the_hub(serve, tmp_path):
    def read(*names, **variables):
        variables |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        variables |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1"}
        lines = subprocess.check_output([sys.executable, "-c", READ, *names], env=os.environ | variables)
        return [*map(json.loads, lines.splitlines())]

    hub = serve(Hub)
    whole, chosen, unclear, no_config, gone = read(
        "owner/set", f"owner/set@{COMMIT}:two:train_gen", "owner/set:two", "owner/set:three", "owner/gone"
    )
    assert whole == [
        TEXT,
        [
            "training on: owner/set (train)",
            "evaluating on: owner/set (validation)",
            "passed over (the test split): owner/set (test)",
        ],
    ]
    assert chosen[0] == "Test\n"
    assert "choose one to train on, as in owner/set:two:train_sft" in unclear
    assert "'two'" in no_config
    assert "owner/gone does not exist here, and the hub did not give it" in gone
    assert read("owner/set:default", HF_HUB_OFFLINE="1") == [whole]
