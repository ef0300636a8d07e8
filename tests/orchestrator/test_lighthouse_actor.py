"""The actor around the lighthouse, with stand-ins for that."""

import asyncio
import threading
import time

import pytest

from viceroy.orchestrator import lighthouse_actor
from viceroy.orchestrator.lighthouse_actor import LighthouseActor, LighthouseSpec
from viceroy.settings.run import RunConfig


class Doubting:
    """As `ft.Lighthouse` does, it tells of the doubt in one call and goes back in the next."""

    calls = 0

    def take_events(self, timeout):
        self.calls += 1
        if self.calls == 1:
            return [{"event": "going_back", "first": 3, "last": 5, "cause": "a chip computes wrongly"}]
        raise EOFError("it goes back")

    def renew(self, as_of, heard):
        pass


def test_it_goes_back_only_once_a_manager_has_heard_of_the_doubt(monkeypatch):
    lighthouse = Doubting()
    monkeypatch.setattr(lighthouse_actor, "_open", lambda spec, through_server: lighthouse)

    async def manage():
        actor = LighthouseActor(LighthouseSpec(RunConfig(), None, "job", "", None, None, None), None)
        collecting, take = asyncio.create_task(actor._collect()), LighthouseActor.take._method
        for _ in range(2):  # The first answer is lost.
            _, ((number, _, message),) = await take(actor, 0, 0, 0, time.monotonic(), 60)
            assert message.doubt.first == 3
            await asyncio.wait([collecting], timeout=0.05)
            assert lighthouse.calls == 1
        await take(actor, 0, number, 0, time.monotonic(), 0)
        with pytest.raises(EOFError, match="it goes back"):
            await asyncio.wait_for(collecting, 60)

    asyncio.run(manage())


class Busy:
    def __init__(self):
        self.calls, self.threads = 0, set()

    def take_events(self, timeout):
        self.calls += 1
        self.threads.add(threading.get_ident())
        if self.calls == 2000:
            raise EOFError("it has ended")
        return []


def test_one_thread_collects_all_events(monkeypatch):
    lighthouse = Busy()
    monkeypatch.setattr(lighthouse_actor, "_open", lambda spec, through_server: lighthouse)

    async def collect():
        actor = LighthouseActor(LighthouseSpec(RunConfig(), None, "job", "", None, None, None), None)
        await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.01) for _ in range(4)))  # The pool has grown.
        await actor._collect()

    with pytest.raises(EOFError, match="it has ended"):
        asyncio.run(collect())
    assert len(lighthouse.threads) == 1
