"""For schedulers that give each worker an id."""

import json
import os
from collections.abc import Sequence

from viceroy.compat.ids import ProcId, Uid

SERVICE_PROC_IDS_ENV = "MONARCH_SERVICE_PROC_IDS"
SERVICE_PROC_RANK_ENV = "MONARCH_SERVICE_PROC_RANK"


def new_service_proc_id() -> ProcId:
    return ProcId(Uid.instance("service"))


def service_proc_addr(address: str, proc_id: ProcId | None) -> str:
    return address if proc_id is None else f"{proc_id}@{address}"


def service_proc_addrs(addresses: Sequence[str], proc_ids: Sequence[ProcId | None]) -> list[str]:
    return [service_proc_addr(*pair) for pair in zip(addresses, proc_ids, strict=True)]


def serialize_service_proc_ids(proc_ids: Sequence[ProcId]) -> str:
    return json.dumps([str(proc_id) for proc_id in proc_ids])


def deserialize_service_proc_ids(text: str) -> list[ProcId]:
    return [ProcId.from_string(each) for each in json.loads(text)]


def ranked_service_proc_id_from_env(*, rank_env: str = SERVICE_PROC_RANK_ENV) -> ProcId | None:
    if SERVICE_PROC_IDS_ENV not in os.environ:
        return None
    proc_ids, rank = (
        deserialize_service_proc_ids(os.environ[SERVICE_PROC_IDS_ENV]),
        os.environ.get(rank_env, ""),
    )
    if not rank.isdecimal() or int(rank) >= len(proc_ids):
        raise ValueError(f"{rank_env} must be a number below {len(proc_ids)}, not {rank!r}")
    return proc_ids[int(rank)]
