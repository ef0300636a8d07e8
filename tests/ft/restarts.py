"""`ft.Loop` in one process. A restart is a second call of the script, with the same holder of snapshots."""

import itertools
import secrets
from concurrent.futures import ThreadPoolExecutor

from viceroy import ft
from viceroy.ft.group import Group
from viceroy.ft.snapshot_files import Holder, SnapshotHost


class Fault(Exception):
    pass


class Launch:
    def __init__(self, folder, monkeypatch):
        self.events, self._monkeypatch, self._folder = [], monkeypatch, folder
        self._holder = Holder(name := f"test-{secrets.token_hex(8)}")
        self.host, self._incarnations = SnapshotHost(name, 1, 1), itertools.count()
        monkeypatch.setattr(ft.launcher, "on_event", self.events.append)
        monkeypatch.setattr(ft.launcher, "on_commit", lambda commit: None)

    def __call__(self, script, *arguments, every=1, **options):
        """A checkpoint at every step makes a snapshot of each, however short the steps are."""
        seat = ft.Seat("", "job", 0, next(self._incarnations))
        known = {each["key"]: each["value"] for each in self.all("remembered")}
        group = Group(seat, self.host, ("", 0), str(self._folder), every, 3, known, frozenset(known), False)
        # On a thread of its own, the test's variables are not among the script's.
        with self._monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
            patch.setattr(ft.launcher, "group", group)
            try:
                return thread.submit(script, *arguments, **options).result()
            finally:
                if group.protection:
                    group.protection._retire()

    def all(self, kind):
        return [each for each in self.events if each["event"] == kind]
