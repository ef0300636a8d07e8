"""Jobs: named meshes of hosts from a scheduler, which outlive the client. See docs/jobs.md."""

from viceroy.actor import hosts_from_config
from viceroy.compat.service_ids import (
    SERVICE_PROC_IDS_ENV,
    SERVICE_PROC_RANK_ENV,
    deserialize_service_proc_ids,
    new_service_proc_id,
    ranked_service_proc_id_from_env,
    serialize_service_proc_ids,
    service_proc_addr,
    service_proc_addrs,
)

from ._exec import exec_command, shell
from ._forward import PortForwarder
from ._login import LoginJob, ProcessState, SSHJob
from ._trait import (
    DEFAULT_JOB_PATH,
    JobState,
    JobTrait,
    MeshAdminConfig,
    TelemetryConfig,
    job_load,
    job_loads,
)
from .contexts import load_current_job, set_current_job
from .local import LocalJob, ProcessJob
from .skypilot import SkyPilotJob
from .slurm import SlurmJob
from .sync import Workspace

__all__ = [
    "DEFAULT_JOB_PATH",
    "SERVICE_PROC_IDS_ENV",
    "SERVICE_PROC_RANK_ENV",
    "JobState",
    "JobTrait",
    "LocalJob",
    "LoginJob",
    "MeshAdminConfig",
    "PortForwarder",
    "ProcessJob",
    "ProcessState",
    "SSHJob",
    "SkyPilotJob",
    "SlurmJob",
    "TelemetryConfig",
    "Workspace",
    "deserialize_service_proc_ids",
    "exec_command",
    "hosts_from_config",
    "job_load",
    "job_loads",
    "load_current_job",
    "new_service_proc_id",
    "ranked_service_proc_id_from_env",
    "serialize_service_proc_ids",
    "service_proc_addr",
    "service_proc_addrs",
    "set_current_job",
    "shell",
]
