"""Numbered micro-batches from TorchTitan's own loader. `scripts/test-titan.sh` runs these."""

import itertools
import json

import pytest
import torch
from titan_runs import HEAVY

from viceroy.ft._state import snapshot

pytestmark = HEAVY


@pytest.fixture
def make(tmp_path, monkeypatch):
    """A pass over its text is about ten micro-batches, and some documents are longer than one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    from viceroy import titan
    from viceroy.titan.stream import Stream

    (tmp_path / "text").mkdir()
    lines = (json.dumps({"text": f"{n} " * (3 + 5 * n)}) for n in range(8))
    (tmp_path / "text/data.json").write_text("\n".join(lines))

    def make(*flags):
        flags = [*titan.sample_data(), "--dataloader.dataset_path", str(tmp_path / "text"), *flags]
        config = titan.parse(["--module", "llama3", "--config", "llama3_debugmodel", *flags])
        words = config.tokenizer.build(tokenizer_path=config.hf_assets_path)
        shape = {"dp_world_size": 1, "dp_rank": 0, "tokenizer": words, "seq_len": 16, "local_batch_size": 2}
        return Stream(config.dataloader.build(**shape), 3), config.dataloader.build(**shape)

    return make


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_healer_goes_on_from_a_donors_state_at_any_place(make, workers):
    donor, loader = make("--dataloader.num_workers", workers)
    expected = list(itertools.islice(loader, 40))
    healer, _ = make("--dataloader.num_workers", workers)
    states = {}
    for committed in range(0, 32, 4):
        donor.forget_before(committed)
        torch.testing.assert_close(donor[committed + 7], expected[committed + 7])
        states[committed] = snapshot.encode(donor.state_dict())
        assert committed - 3 < donor.state_dict()[0] <= committed
    for committed in (12, 28, 4, 8, 0, 24):  # Going back is a return to a checkpoint.
        healer.load_state_dict(snapshot.decode(states[committed]))
        healer.forget_before(committed)
        for number in (committed + 2, committed):
            torch.testing.assert_close(healer[number], expected[number])


def test_a_healer_that_has_let_nothing_go_passes_on_the_state_that_it_was_given(make):
    donor, loader = make()
    healer, _ = make()
    donor.forget_before(10)
    state = snapshot.encode(donor.state_dict())
    healer.load_state_dict(snapshot.decode(state))
    healer.forget_before(0)  # While it replays commits, `committed_samples` is that of its start.
    assert snapshot.encode(healer.state_dict()) == state
    torch.testing.assert_close(healer[14], next(itertools.islice(loader, 14, None)))


def test_the_end_of_the_data_is_named(make):
    stream, _ = make("--dataloader.no-infinite")
    with pytest.raises(RuntimeError, match="the data ended after 10 micro-batches"):
        stream[50]
