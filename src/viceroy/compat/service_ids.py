"""For schedulers that give each worker an id."""

import json
import os
from collections.abc import Sequence

from viceroy.compat.ids import ProcId, Uid

SERVICE_PROC_IDS_ENV = "MONARCH_SERVICE_PROC_IDS"
SERVICE_PROC_RANK_ENV = "MONARCH_SERVICE_PROC_RANK"


def new_service_proc_id() -> ProcId:
    """A new random id for a worker."""
    return ProcId(Uid.instance("service"))


def service_proc_addr(address: str, proc_id: ProcId | None) -> str:
    """The address with the id in front, if there is one."""
    return address if proc_id is None else f"{proc_id}@{address}"


def service_proc_addrs(addresses: Sequence[str], proc_ids: Sequence[ProcId | None]) -> list[str]:
    """`service_proc_addr` of each pair."""
    return [service_proc_addr(*pair) for pair in zip(addresses, proc_ids, strict=True)]


def serialize_service_proc_ids(proc_ids: Sequence[ProcId]) -> str:
    """The ids as text, for `SERVICE_PROC_IDS_ENV`."""
    return json.dumps([str(proc_id) for proc_id in proc_ids])


def deserialize_service_proc_ids(text: str) -> list[ProcId]:
    """The reverse of `serialize_service_proc_ids`."""
    return [ProcId.from_string(each) for each in json.loads(text)]


def ranked_service_proc_id_from_env(*, rank_env: str = SERVICE_PROC_RANK_ENV) -> ProcId | None:
    """This worker's id, by its rank in `rank_env`. None if the scheduler set no ids."""
    if SERVICE_PROC_IDS_ENV not in os.environ:
        return None
    proc_ids, rank = (
        deserialize_service_proc_ids(os.environ[SERVICE_PROC_IDS_ENV]),
        os.environ.get(rank_env, ""),
    )
    if not rank.isdecimal() or int(rank) >= len(proc_ids):
        raise ValueError(f"{rank_env} must be a number below {len(proc_ids)}, not {rank!r}")
    return proc_ids[int(rank)]
