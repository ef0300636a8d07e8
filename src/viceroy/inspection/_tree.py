"""The tree of hosts, procs and actors."""

import os
import threading
import time
from pathlib import Path
from typing import Any

from ._names import replica_of
from .survey import Host, Proc, Usage, survey

Node = dict[str, Any]

_EMPTY = ("pid", "rank", "replica", "queue", "call", "call_seconds", "cpu", "memory", "gpu", "gpu_memory")
_LEAST_SECONDS = 0.25  # CPU use is a mean since the last look, if that lies between these.
_MOST_SECONDS = 15.0


def _node(kind: str, id: str, parent: str | None, name: str, host: str, state: str) -> Node:
    names = {"id": id, "parent": parent, "kind": kind, "name": name, "host": host, "state": state}
    return names | dict.fromkeys(_EMPTY)


def _own_usage(hosts: list[Host]) -> list[Host]:
    """Fills in the client's usage, which its agent cannot read because the client is not its child."""
    for proc in hosts[0].procs:
        if proc.name == "client" and proc.state == "running" and proc.usage.pid is None:
            proc.usage = Usage.of(Path("/proc/self/stat").read_text("latin-1"), os.sysconf("SC_PAGESIZE"))
    return hosts


class Tree:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._before: tuple[float, dict[tuple[str, int | None], float | None]] = (-_MOST_SECONDS, {})
        self._actors: dict[tuple[str, int | None], list[Node]] = {}

    def look(self, addresses: list[str]) -> list[Node]:
        if time.monotonic() - self._before[0] > _MOST_SECONDS:
            self._note(time.monotonic(), _own_usage(survey(addresses).get()))
        then, spent = self._before
        time.sleep(max(then + _LEAST_SECONDS - time.monotonic(), 0))
        now = time.monotonic()
        hosts = _own_usage(survey(addresses, "actors").get())
        self._note(now, hosts)

        def use(host: Host, usage: Usage) -> Node:
            before = spent.get((host.address, usage.pid))
            cpu = None if before is None or usage.seconds is None else (usage.seconds - before) / (now - then)
            return {"pid": usage.pid, "memory": usage.memory, "cpu": cpu and round(cpu, 3)}

        nodes: list[Node] = []
        with self._lock:
            known, self._actors = self._actors, {}
            for host in hosts:
                state = "running" if host.usage.pid else "not answering"
                top = _node("host", host.address, None, host.name, host.name, state) | use(host, host.usage)
                nodes.append(top)
                for proc in host.procs:
                    node = self._proc(host, proc) | use(host, proc.usage)
                    key = node["id"], node["pid"]
                    # For a proc that does not answer, show the actors that it last reported.
                    self._actors[key] = proc.answer["actors"] if proc.answer else known.get(key, [])
                    nodes += [node, *(self._actor(node, each, proc) for each in self._actors[key])]
                    for total in ("cpu", "memory", "gpu_memory"):
                        if node[total] is not None:
                            top[total] = round((top[total] or 0) + node[total], 3)
        return nodes

    def _note(self, now: float, hosts: list[Host]) -> None:
        usages = [(h.address, usage) for h in hosts for usage in [h.usage, *(p.usage for p in h.procs)]]
        self._before = now, {(address, usage.pid): usage.seconds for address, usage in usages}

    @staticmethod
    def _proc(host: Host, proc: Proc) -> Node:
        state = "not answering" if proc.state == "running" and not proc.answer else proc.state
        node = _node(
            "proc", f"{proc.mesh:x}.{proc.rank}", host.address, proc.name.rstrip("."), host.name, state
        )
        gpu: Node = (proc.answer or {}).get("gpu", {})
        return node | {"rank": proc.rank, "replica": replica_of(proc.name)} | gpu

    @staticmethod
    def _actor(parent: Node, actor: Node, proc: Proc) -> Node:
        id = f"{parent['id']}.{actor['id']}"
        node = _node("actor", id, parent["id"], actor["name"].rstrip("."), proc.host, "unknown")
        node |= {"pid": parent["pid"], "rank": actor["rank"], "replica": parent["replica"]}
        return node | (actor["now"] if proc.answer else {})
