"""`viceroy train`, in the controller."""

import asyncio
import contextlib
from pathlib import Path

from viceroy._base.usage import UsageError
from viceroy.actor import HostMesh
from viceroy.launch.hosts import HostCheck
from viceroy.launch.program import Prepared, Program, Seen
from viceroy.launch.provider import copy_files
from viceroy.launch.resuming import checkpoints
from viceroy.orchestrator.cluster import Cluster
from viceroy.train import export, hub, identity, resuming
from viceroy.train.config import Config
from viceroy.train.data import Corpus, prepare
from viceroy.train.data.shards import is_shard
from viceroy.train.peaks import peak_flops
from viceroy.train.preload import preload_for
from viceroy.train.workload import COPIED_TOKENS, TrainingWorkload


def _about_model(config: Config, corpus: Corpus) -> list[str]:
    known, lines = config.architecture, []
    if config.pretrained and not config.is_fine_tuning:
        lines.append(f"{config.model} has no weights, so the model starts from random ones")
    if known.unused:
        lines.append(
            f"{known.unused:,} tensors of {config.model} are no part of its language model, and are left out"
        )
    if config.uses_transformers and not known.packs and corpus.is_packed:
        lines.append(f"{config.model} would let packed samples see each other, so each row holds one")
    return lines


class TrainingProgram(Program[Config]):
    """Trains the model that its settings describe."""

    def finished_already(self) -> str | None:
        """A scheduler may repeat the command of a run that has finished."""
        config = self.config
        if not resuming.has_finished(config):
            return None
        resuming.check_same_job(config, identity.of_data(config, prepare(config)))
        return f"the run in {config.out} has finished its {config.steps} steps; a higher --steps goes on"

    def check_input(self) -> list[str]:
        """Reads the data, and compares it with that of the run that is resumed."""
        config, report = self.config, list[str]()
        inputs = identity.of_data(config, prepare(config, report.append))
        if config.resume and checkpoints(config):
            resuming.check_same_job(config, inputs)
        return report

    async def provision(self, hosts: HostMesh, seen: Seen) -> None:
        """Copies the tokens, unless the hosts see those or the text that they are made from."""
        config = self.config
        reads_source = not config.resume or config.lora or config.architecture.remote
        if (
            config.pretrained
            and reads_source
            and hub.is_folder(config.model)
            and not await seen([config.model])
        ):
            raise UsageError(f"The model is not copied, and a host does not see {config.model}.")
        paths = await asyncio.to_thread(lambda: prepare(config).paths())
        if await seen(paths) or (config.data and await seen(list(config.data))):
            return
        if (ready := [path for path in paths if is_shard(path)]) and not await seen(ready):
            raise UsageError(f"Ready tokens are not copied, and a host does not see {ready[0]}.")
        await copy_files([Path(path) for path in paths if not is_shard(path)], hosts, COPIED_TOKENS)

    def prepare(self, cluster: Cluster) -> Prepared:
        """Reads the data while the hosts import torch."""
        config, report = self.config, list[str]()
        preload = preload_for(config)
        check = HostCheck(cluster, config, preload, config.device != "cpu", may_fail=len(preload) > 1)
        with contextlib.closing(check):
            corpus = prepare(config, report.append)
            inputs = identity.of_data(config, corpus)
            if config.pretrained and not config.resume:
                inputs["model_digest"] = identity.of_model(config.model, config)
            check.finish()
        if config.device == "gpu" and not cluster.gpus:
            raise UsageError("--device gpu needs a GPU, and this build of PyTorch sees none.")
        if config.reduce == "nccl" and not cluster.gpus:
            raise UsageError("--reduce nccl needs a GPU.")
        if config.precision == "fp8" and not cluster.gpus:
            raise UsageError("--precision fp8 needs a GPU.")
        start = resuming.check_same_job(config, inputs) if config.resume else {}
        report += _about_model(config, corpus)
        if "model_digest" in start:
            resuming.check_same_source(config, start)
            inputs["model_digest"] = start["model_digest"]
        plan = export.plan(config, corpus, start)
        if config.pretrained and "model_settings" not in plan:
            report.append(f"{config.model} is not at hand, so its generation settings are lost; give --model")
        data, groups = (
            (inputs["data"], inputs["data_digests"]),
            len(cluster.hosts) // config.hosts_per_replica,
        )
        workload = TrainingWorkload(
            config, corpus, data, cluster.gpus, groups, cluster.shared_out, preload, plan
        )
        devices = min(cluster.gpus * len(cluster.hosts), config.replicas * config.procs_per_replica)
        about = {"gpus": cluster.gpus, "peak_flops": devices * peak_flops(cluster.gpu_name) or None}
        changed = resuming.changed_settings(config, start) if start else None
        return Prepared(workload, about | inputs | plan, report, [changed] if changed else [])
