"""The actor around the lighthouse, with a stand-in that finds steps in doubt."""

import asyncio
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
