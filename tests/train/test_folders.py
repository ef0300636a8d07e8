"""A dataset's folder, as each tool leaves it: what is trained on, evaluated on, passed over or refused."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from runs import rows_of

from viceroy import cli
from viceroy._base.usage import UsageError
from viceroy.train.data import prepare, selection
from viceroy.train.settings import make_config

ONE = "-00000-of-00001.parquet"
HASH = "0123456789abcdef" * 2


def card(*configs):
    return (
        "---\nlicense: mit\nconfigs:\n" + "".join(f"- {json.dumps(each)}\n" for each in configs) + "---\n# A"
    )


def config(name, **splits):
    return {"config_name": name, "data_files": [{"split": k, "path": v} for k, v in splits.items()]}


# A name after + is trained on, after = evaluated on, and after - passed over. Then comes the card, if any.
READ = {
    "hub": (f"+data/train{ONE} =data/validation{ONE} -data/test{ONE} -LICENSE -logo.png -set.py", card({})),
    "hub, named by its card": (
        "+a/1.parquet =b/1.parquet -c/1.parquet -d/train.parquet",
        card(config("x", train="a/*", dev=["b/1.parquet"], unsupervised="c/**")),
    ),
    "hub, with a default": (
        "+all/1.parquet -sample/1.parquet",
        card(config("sample", train="sample/*"), config("default", train="all/*")),
    ),
    "hub, partly downloaded": (
        "+sample/1.parquet",
        card(config("default", train="all/*"), config("sample", train="sample/*")),
    ),
    "hub, by data_dir": (
        "+en/train.jsonl =en/val.jsonl -de/train.jsonl",
        card({"config_name": "e", "data_dir": "en", "default": True}, {"data_dir": "de", "config_name": "d"}),
    ),
    "hub, a split within another": (
        "+a.jsonl -b.jsonl", card(config("x", train="*.jsonl", test="b.jsonl", train_sample="a.jsonl")),
    ),
    "c4": "+c4-train.00000-of-01024.json.gz =c4-validation.00000-of-00008.json.gz -README.md",
    "pile": "+train/00.jsonl.zst +train/01.jsonl.zst =val.jsonl.zst -test.jsonl.zst -SHA256SUMS.txt",
    "datasets": "-dataset_dict.json +train/data-00000-of-00001.arrow -train/state.json"
    " -train/dataset_info.json -train/cache-0123456789abcdef.arrow -test/data-00000-of-00001.arrow",
    "megatron": "+c_text_document.bin +c_text_document.idx -gpt2-vocab.json -gpt2-merges.txt"
    " -c_text_document_train_indexmap_9ns_2048sl_1234s_doc_idx.npy -c_label_document.bin"
    f" -cache/{HASH}-GPTDataset-train-shuffle_index.npy -cache/{HASH}-GPTDataset-valid-description.txt",
    "masks": "+token_ids_part_0000.npy -labels_mask_part_0000.npy -attention_mask.npy -doc_offsets.npy",
    "nanogpt": "+train.bin =val.bin -meta.pkl -prepare.py -input.txt -readme.md",
    "spark": "+part-00000-a.snappy.parquet -_metadata -_committed_7 -_temporary/0/part-00001-a.parquet",
    "spark, partitioned": "+split=train/part-00000 =split=val/part-00000 -split=test/part-00000",
    "wikitext": "+wiki.train.raw =wiki.valid.raw -wiki.test.raw -download.sh",
    "a person's": "+TRAIN.JSONL =Eval.jsonl -notes.txt -train.jsonl.bak",
    "eval beside validation": "+train.txt =dev.txt -eval.txt",
    "no name for training": "+corpus.jsonl =corpus_val.jsonl -test.jsonl",
    "words within a split": "+train/my_test_case.txt +train/b.txt -test/how_to_train.txt",
    "notes": "+a.md +b.jsonl +test-results.txt +training-plan.md +contest.txt",
    "code": "+train.py +test.py +tests/test_a.py +license.py +docs/dev.md -README.md -LICENSE-MIT",
}  # fmt: skip
REFUSED = {
    "several configurations: en .*en/1.parquet.*de": (
        "en/1.parquet de/1.parquet", card(config("en", train="en/*"), config("de", train="de/*")),
    ),
    "several splits .*train_sft.*train_gen": (
        "a.parquet b.parquet", card(config("x", train_sft="a.parquet", train_gen="b.parquet")),
    ),
    "`configs` .* cannot be read": ("a.parquet", "---\nconfigs: [3]\n---\n"),
    "files of no split: extra.jsonl": "train.jsonl extra.jsonl",
    "no training data, only .*test.jsonl": "test.jsonl validation.jsonl",
    "no training data, only README.md": "README.md",
    "may be for validation or tests: valid.txt": "corpus.txt valid.txt",
    "may be for validation or tests: unit_test_code.jsonl": "web.jsonl unit_test_code.jsonl",
    "same data twice: a.jsonl, a.jsonl.gz": "a.jsonl a.jsonl.gz",
    "same data twice: train.jsonl, train.parquet": "train.jsonl train.parquet",
    "another set: data-00000-of-00001.arrow, data-00000-of-00002": (
        "data-00000-of-00001.arrow data-00000-of-00002.arrow", None,
    ),
    "another set: notes.txt, part-00000": "part-00000 notes.txt",
    "several kinds": "README.md a.txt b.txt c.jsonl",
    "Delta table": "part-00000.parquet _delta_log/0.json",
}  # fmt: skip


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text(content)


def lay_out(case):
    names, readme = (case, None) if isinstance(case, str) else case
    for name in names.split():
        save(name.lstrip("+=-"), "x" * (10 if name[0] == "-" else 100))
    if readme:
        save("README.md", readme)
    return names.split() + ["-README.md"] * bool(readme)


def roles(*patterns):
    chosen = selection.select(patterns, [], 2)
    groups = [("+", chosen.train), ("=", chosen.validation), *(("-", v) for v in chosen.passed_over.values())]
    return sorted(mark + os.path.relpath(file.path, "set") for mark, files in groups for file in files)


@pytest.mark.parametrize("name", READ)
def test_each_file_gets_its_role(name):
    expected = sorted(lay_out(READ[name]))
    assert roles("set") == roles("./set/*") == expected


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_unclear_is_refused_with_the_candidates(cause):
    lay_out(REFUSED[cause])
    with pytest.raises(UsageError, match=cause):
        roles("set")


def test_what_the_user_names_is_read():
    lay_out("README.md train/a.txt test/test-1.txt val/a.txt")
    assert roles("set/test") == roles("set/*/test-*") == roles("set/test/test-1.txt") == ["+test/test-1.txt"]
    assert roles("set/**/README.md") == ["+README.md"]
    assert roles("set", "set/test", "set/README.md") == [
        "+README.md", "+test/test-1.txt", "+train/a.txt", "=val/a.txt",
    ]  # fmt: skip


def test_a_mask_under_any_name_is_not_trained_on():
    os.mkdir("set")
    np.save("set/x.npy", np.arange(200))
    np.save("set/y.npy", np.arange(200) % 2)
    with pytest.raises(UsageError, match=r"y\.npy looks like a mask"):
        prepare(make_config(data="set"))


def numbers(samples):
    return sorted(int(bytes(row[:7].tolist())) for row in samples)


@pytest.mark.parametrize("prepared", [False, True])
def test_all_of_the_training_split_is_trained_on_and_the_loss_is_of_validation(prepared, capsys):
    for name, first in [("train", 0), ("valid", 1000), ("test", 2000)]:
        save(f"{name}.txt", "".join(f"{first + number:07}\n" for number in range(101)))
    save("README.md", "About this.")
    report = []
    if prepared:
        assert cli.main(["prepare", "--data", "set", "--out", "tokens"]) == 0
    corpus = prepare(make_config(data="tokens" if prepared else "set", seq_len=8), report.append)
    corpus = pickle.loads(pickle.dumps(corpus))
    assert numbers(corpus.samples(0, 100)) == list(range(100))
    assert numbers(rows_of(corpus.held_out(4))) == [1000, 1025, 1050, 1075]
    assert len(corpus.paths()) == 2
    assert (capsys.readouterr().err.replace("viceroy: ", "").splitlines() if prepared else report) == [
        "training on: set/train.txt",
        "evaluating on: set/valid.txt",
        "passed over (documentation): set/README.md",
        "passed over (the test split): set/test.txt",
    ]


def test_without_its_validation_split_the_data_is_other_data():
    save("train.txt", "a" * 100)
    save("val.txt", "b" * 20)
    both, alone = (prepare(make_config(data=data, seq_len=8)) for data in ("set", "set/train.txt"))
    assert both.fingerprint() != alone.fingerprint()  # It is read in another order.
    report = []
    assert rows_of(prepare(make_config(data="set", seq_len=32), report.append).held_out(1))[0, 0] == ord("a")
    assert "passed over (shorter than one sample): set/val.txt" in report
