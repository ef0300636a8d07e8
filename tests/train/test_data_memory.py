"""Preparing ten times the data takes no more memory. With -s, it prints the peaks."""

import csv
import io
import json
import os
import subprocess
import sys
import tarfile

import pyarrow.parquet
import pytest

from viceroy.train.data import tokenizer

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

MEASURE = """
import re, sys
from viceroy.train.data import prepare
from viceroy.train.settings import make_config
prepare(make_config(data=sys.argv[1], tokenizer=sys.argv[2], seq_len=4096))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def texts(megabytes):
    return (f"{number:09} " * 200 for number in range(500 * megabytes))


def json_lines(path, megabytes):
    with path.open("w") as out:
        out.writelines(json.dumps({"text": text}) + "\n" for text in texts(megabytes))


def json_array(path, megabytes):
    with path.open("w") as out:
        out.write("[")
        out.writelines(json.dumps({"text": text}) + "," for text in texts(megabytes))
        out.write('{"text": "end"}]')


def table(path, megabytes):
    with path.open("w") as out:
        csv.writer(out).writerows([text] for text in ["text", *texts(megabytes)])


def parquet(path, megabytes):  # As one row group.
    pyarrow.parquet.write_table(pyarrow.table({"text": [*texts(megabytes)]}), path, compression="none")


def arrow(path, megabytes):  # In batches of 1,000 rows, as `datasets` writes them.
    rows = pyarrow.table({"text": [*texts(megabytes)]})
    with pyarrow.ipc.new_stream(path, rows.schema) as out:
        out.write_table(rows, 1000)


def archive(path, megabytes):
    with tarfile.open(path, "w") as out:
        for number, text in enumerate(texts(megabytes)):
            (member := tarfile.TarInfo(f"{number}.txt")).size = len(text)
            out.addfile(member, io.BytesIO(text.encode()))


def chats(path, megabytes):
    with path.open("w") as out:
        for text in texts(megabytes):
            turns = [{"role": "user", "content": text[:500]}, {"role": "assistant", "content": text[500:]}]
            print(json.dumps({"messages": turns}), file=out)


CASES = {
    "text.jsonl": (json_lines, 20),
    "text.json": (json_array, 20),
    "text.csv": (table, 20),
    "text.parquet": (parquet, 20),
    "text.arrow": (arrow, 20),
    "text.tar": (archive, 20),
    "chats.jsonl": (chats, 20),
    "chats-with-a-tokenizer.jsonl": (chats, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_memory_is_flat(tmp_path, name):
    (write, usual), words, peaks = CASES[name], "bytes", []
    if "tokenizer" in name:
        for file, content in tokenizer.files_for_bytes().items():
            (tmp_path / file).write_bytes(content)
        words = str(tmp_path)
    for megabytes in (usual, 10 * usual):
        write(path := tmp_path / name, megabytes)
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        peaks.append(
            int(subprocess.check_output([sys.executable, "-c", MEASURE, path, words], env=environment)) >> 10
        )
        path.unlink()
    print(f"\n{name}: {peaks[0]} MiB for {usual} MB, and {peaks[1]} MiB for {10 * usual} MB")
    assert peaks[1] < 1.25 * peaks[0]
