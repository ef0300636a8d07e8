"""Trains with the Lightning package that is named first, once for each further name on the command line."""

import importlib
import os
import sys
from pathlib import Path

import mishaps
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanSquaredError

pl = importlib.import_module(sys.argv[1])


class Noisy(Dataset):
    def __init__(self, size):
        self.x, self.served = torch.randn(size, 8), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        self.served += 1
        return self.x[i] + 0.1 * torch.randn(8) + self.served / 1000, self.x[i].sin().sum(0, keepdim=True)


class Stream(IterableDataset):
    def __init__(self):
        self.samples = Noisy(52)

    def __iter__(self):
        return (self.samples[i] for i in range(52))


class Watcher(pl.Callback):
    """Has state that it declares nowhere."""

    def __init__(self, name):
        self.name, self.digests, self.epochs = name, [], []

    def on_train_batch_end(self, trainer, module, *_):
        self.digests.append(mishaps.digest(module.parameters()))
        if (
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
            or not trainer.fit_loop._should_accumulate()
        ):
            mishaps.did(self.name, trainer.global_step)

    def on_validation_batch_end(self, trainer, *_):
        mishaps.reach(f"{self.name} evaluation {trainer.global_step}")

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append({name: value.item() for name, value in trainer.callback_metrics.items()})


class Interrupted(pl.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        mishaps.reach(f"{Path(trainer.default_root_dir).name} saving {trainer.global_step}")


class Fsdp(pl.strategies.FSDPStrategy):
    """Lightning's own is for GPUs, and torch's FSDP takes a CPU only if it is named."""

    def _setup_model(self, model):
        if self.root_device.type == "cpu":
            options = {"device_id": self.root_device, **self.kwargs}
            model = torch.distributed.fsdp.FullyShardedDataParallel(model, **options)
        return super()._setup_model(model)

    def lightning_module_state_dict(self):
        """On a CPU, torch crashes as it gathers these for a checkpoint."""
        return {} if self.root_device.type == "cpu" else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer):
        return {} if self.root_device.type == "cpu" else super().optimizer_state(optimizer)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 1))
        self.error, self.losses = MeanSquaredError(), []

    def on_train_epoch_start(self):
        self.net[2].p += 0.05
        self.losses.clear()
        # FSDP's version 1 would itself overlook this in the first step after a validation.
        if not isinstance(self.trainer.strategy, Fsdp):
            with torch.no_grad():
                next(self.parameters()).mul_(0.9)

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(guess := self.net(batch[0]), batch[1])
        self.error(guess.detach(), batch[1])
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("worst", torch.stack(self.losses).max())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [
            {"scheduler": decay, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Manual(Net):
    """Its second optimizer adds up the gradients of three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batches, index):
        self.manual_backward(
            super().training_step([torch.cat(each) for each in zip(*batches, strict=True)], index)
        )
        for optimizer in self.optimizers()[: 2 if index % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 3e-3) for part in (self.net[:2], self.net[2:])]


class Sharded(Net):
    def configure_model(self):
        for part in (self.net[0], self.net):
            torch.distributed.fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])


def loader(size=104, **options):
    """An epoch on two ranks has 13 batches, so its seventh step is a short one."""
    return DataLoader(Noisy(size), 4, shuffle=True, **options)


def fit(name, module, data, callbacks=(), **options):
    watcher = Watcher(name)
    checkpoints = Interrupted(monitor="val_loss" if isinstance(module, Net) else None, save_last=True)
    on_gpu = torch.cuda.is_available()
    options = {"accumulate_grad_batches": 2, "max_epochs": 3, "logger": False, "strategy": "ddp", **options}
    trainer = pl.Trainer(
        **{"accelerator": "gpu", "devices": 1, "num_nodes": mishaps.RANKS}
        if on_gpu
        else {"devices": mishaps.RANKS},
        default_root_dir=name,
        callbacks=[watcher, checkpoints, *callbacks],
        log_every_n_steps=1,
        enable_model_summary=False,
        deterministic=True,
        **options,
    )
    trainer.fit(module, data, None if data is None else DataLoader(Noisy(16), 4))
    trainer.strategy.barrier()
    mishaps.report(
        name,
        weights=[*module.parameters(), *module.buffers()],
        callback=[watcher.epochs, watcher.digests],
        state=[trainer.global_step, trainer.current_epoch, os.path.relpath(checkpoints.best_model_path)],
        checkpoints=sorted(map(str, Path(name).rglob("*.ckpt"))),
        next_random=torch.rand(1),
    )


def best(name):
    """No validation counts as better, so it stops after the third epoch, at step 21."""
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=100, patience=2)
    loggers = [pl.loggers.TensorBoardLogger(name, "board"), pl.loggers.CSVLogger(name, "table")]
    fit(name, Net(), loader(), [stopping], max_epochs=9, logger=loggers)


def logged(name):
    loggers = [pl.loggers.WandbLogger(id=None), pl.loggers.MLFlowLogger()]
    fit(name, Net(), loader(), logger=[pl.loggers.CSVLogger(name), *loggers])


def demo(name):
    module = importlib.import_module(f"{pl.__name__}.demos.boring_classes").BoringModel()
    fit(name, module, None, limit_train_batches=13)


FITS = {
    **{each.__name__: each for each in (best, logged, demo)},
    "stream": lambda name: fit(name, Net(), DataLoader(Stream(), 4), max_steps=18, val_check_interval=4),
    "workers": lambda name: fit(name, Net(), loader(num_workers=1)),
    "manual": lambda name: fit(name, Manual(), [loader(56), loader(24)], accumulate_grad_batches=1),
    "sharded": lambda name: fit(
        name, Sharded(), loader(), strategy=pl.strategies.ModelParallelStrategy(mishaps.RANKS, 1)
    ),
    "fsdp": lambda name: fit(name, Net(), loader(), strategy=Fsdp()),
    "unknown": lambda name: fit(name, Net(), loader(), max_epochs=1, reload_dataloaders_every_n_epochs=1),
}

for name in sys.argv[2:]:
    pl.seed_everything(0)
    FITS[name](name)
