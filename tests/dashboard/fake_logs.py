"""Event logs whose every time is known."""

import json


class FakeLog:
    def __init__(self, folder, replicas=4, start=1_700_000_000):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path = folder, folder / "events.jsonl"
        self.now = self.step = 0
        self.epoch, self.everyone = 1, list(range(replicas))
        self._start, self._members, self._lines = start, self.everyone, []
        self.add("run_started", format=1, config={"replicas": replicas, "model": "tiny"})
        for replica in self.everyone:
            self.started(replica)

    def add(self, kind, after=0, /, **fields):
        self.now += after
        self._lines.append(json.dumps({"time": self._start + self.now, "event": kind, **fields}) + "\n")

    def started(self, replica, after=0):
        self.add("proc_started", after, role="trainer", replica=replica, rank=0, host=f"node{replica}", pid=1)

    def commits(self, count, without=(), gap=1, loss=None):
        members = [replica for replica in self.everyone if replica not in without]
        self.epoch, self._members = self.epoch + (members != self._members), members
        for _ in range(count):
            self.step += 1
            value = loss or 2 + 40 / (10 + self.step**0.5)
            self.add(
                "commit", gap, step=self.step, epoch=self.epoch, replicas=members, loss=value, tokens=100
            )

    def crash(self, replica, cause="Traceback\nValueError: no"):
        """It is away for 8 steps."""
        self.add("failure", replica=replica, rank=0, incarnation=0, cause=cause)
        self.commits(1, [replica])
        self.started(replica)
        self.commits(2, [replica])
        self.add("healing", replica=replica)
        self.commits(5, [replica])
        donors = [other for other in self.everyone if other != replica][:2]
        self.add("healed", replica=replica, step=self.step, donors=donors, bytes=3_000_000, seconds=5)
        self.commits(1)
        self.add("rejoined", replica=replica, step=self.step, seconds=9)

    def write(self):
        with self.path.open("a") as log:
            log.writelines(self._lines)
        self._lines.clear()
        return self.folder
