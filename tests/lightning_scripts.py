"""Jobs in Lightning's style. Each takes the package to run on, and gives its Trainer's options, model and data."""

import importlib
import inspect
from types import SimpleNamespace

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

STAGES = "train", "validation", "test", "predict"
HOOKS = [
    *("setup", "teardown", "on_fit_start", "on_fit_end", "on_sanity_check_start", "on_sanity_check_end"),
    *(f"on_{stage}_{part}{edge}" for stage in STAGES for part in ("", "epoch_", "batch_") for edge in ("start", "end")),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("prepare_data", "configure_model", "configure_optimizers", "on_before_batch_transfer", "on_after_batch_transfer"),
    *("training_step", "validation_step", "test_step", "predict_step"),
]


def package(name):
    top = importlib.import_module(name)
    inner = top.pytorch
    return SimpleNamespace(**vars(top) | {"callbacks": inner.callbacks, "loggers": inner.loggers})


def traced(cls, calls, label):
    """A subclass that notes each hook as it is called."""

    def noting(name):
        inner = getattr(cls, name)

        def hook(self, *args, **kwargs):
            calls.append(f"{label}.{name}")
            return inner(self, *args, **kwargs)

        # Lightning would see through `functools.wraps`, and take the hook for its own.
        hook.__signature__ = inspect.signature(inner)
        return hook

    absent = [name for name in ("validation_step", "test_step") if name not in vars(cls)]
    return type(cls.__name__, (cls,), {n: noting(n) for n in HOOKS if hasattr(cls, n) and n not in absent})


def loader(count, seed=0, size=4, classes=3):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :classes].argmax(1)), batch_size=size)


def classifier(L, wrap=lambda cls, label: cls):
    class Classifier(L.LightningModule):
        def __init__(self, width=8, lr=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(6, self.hparams.width), nn.Tanh(), nn.Linear(width, 3))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.accuracy(logits := self(batch[0]), batch[1])
            self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_acc": self.accuracy}, sync_dist=True)

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

        def predict_step(self, batch, batch_idx):
            return self(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.train, self.val = loader(22), loader(10, 1)

        def train_dataloader(self):
            return self.train

        def val_dataloader(self):
            return self.val

        def test_dataloader(self):
            return [self.val, loader(5, 2)]

        def predict_dataloader(self):
            return self.val

    options = {"max_epochs": 3, "gradient_clip_val": 0.5, "callbacks": [L.callbacks.LearningRateMonitor("epoch")]}
    return options, wrap(Classifier, "module")(width=5), {"datamodule": wrap(Data, "data")()}


def autoencoder(L, wrap=lambda cls, label: cls):
    class Autoencoder(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)

        def training_step(self, batch, batch_idx):
            return {"loss": sum(F.mse_loss(self.decoder(self.encoder(part)), part) for part in batch.values())}

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.mse_loss(self.decoder(self.encoder(batch[0])), batch[0]))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {name: 2 * part[0] for name, part in batch.items()} if self.trainer.training else batch

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}

    stopping = L.callbacks.EarlyStopping("val_loss", mode="max", patience=1)
    options = {"max_epochs": 9, "min_epochs": 4, "callbacks": [stopping], "limit_val_batches": 2}
    options |= {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    data = {"train_dataloaders": {"a": loader(20), "b": loader(8, 3)}, "val_dataloaders": loader(12, 1)}
    return options, wrap(Autoencoder, "module")(), data


def gan(L, wrap=lambda cls, label: cls):
    class GAN(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))

        def training_step(self, batch, batch_idx):
            real, (for_generator, for_critic) = batch[0], self.optimizers()
            self.toggle_optimizer(for_generator)
            self.manual_backward(F.softplus(-self.critic(self.generator(real.sin()))).mean())
            for_generator.step()
            for_generator.zero_grad()
            self.untoggle_optimizer(for_generator)
            with self.toggled_optimizer(for_critic) if batch_idx % 2 else for_critic.toggle_model():
                fake = self.generator(real.sin()).detach()
                self.manual_backward((F.softplus(-self.critic(real)) + F.softplus(self.critic(fake))).mean())
                self.clip_gradients(for_critic, 0.1, "norm")
                for_critic.step()
                for_critic.zero_grad()

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

        def configure_optimizers(self):
            first, second = (torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic))
            halving = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(first, 0.5)}
            return {"optimizer": first, "lr_scheduler": halving}, {"optimizer": second}

    return {"max_epochs": 3}, wrap(GAN, "module")(), {"train_dataloaders": loader(16)}


def language_model(L, wrap=lambda cls, label: cls):
    class LanguageModel(L.LightningModule):
        def configure_model(self):
            if not hasattr(self, "head"):
                # No random draw: the two packages call this hook in different random states.
                with torch.random.fork_rng():
                    torch.manual_seed(1)
                    self.embedding, self.rnn = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True)
                    self.head = nn.Linear(8, 9)
                self.head.weight = self.embedding.weight

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.rnn(self.embedding(batch[:, :-1]))[0]).mT, batch[:, 1:])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", LanguageModel.training_step(self, batch, batch_idx))

        def train_dataloader(self):
            return DataLoader(torch.arange(40 * 7).view(40, 7) ** 2 % 9, batch_size=4)

        def val_dataloader(self):
            return DataLoader(torch.arange(8 * 7).view(8, 7) ** 2 % 9, batch_size=4)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step", "name": "rate"}]

    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 4, "limit_train_batches": 0.8}
    return options, wrap(LanguageModel, "module")(), {}


def staged(L, wrap=lambda cls, label: cls):
    class Tuned(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6))
            self.head = nn.Linear(6, 3)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, momentum=0.9)

    class Thaw(L.callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch in (1, 2):
                layers = pl_module.backbone[2:] if epoch == 1 else pl_module.backbone[:2]
                self.unfreeze_and_add_param_group(layers, optimizer, initial_denom_lr=2)

    return {"max_epochs": 4, "callbacks": [Thaw()]}, wrap(Tuned, "module")(), {"train_dataloaders": loader(16)}


def backbone(L, wrap=lambda cls, label: cls):
    options, model, data = staged(L, wrap)
    return options | {"max_epochs": 6, "callbacks": [L.callbacks.BackboneFinetuning(1)]}, model, data


def warmed_up(L, wrap=lambda cls, label: cls):
    class WarmedUp(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.told = nn.Linear(6, 3), []

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.zero_grad(set_to_none=False)
            if batch_idx % 2:
                super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
            elif (loss := optimizer_closure()).isfinite():
                optimizer.step(closure=lambda: loss)
            self.told.append((epoch, batch_idx))
            optimizer.optimizer.param_groups[0]["lr"] = 0.01 * min(4, self.trainer.global_step + 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.001)

    options = {"max_epochs": 2, "callbacks": [L.callbacks.LearningRateMonitor("epoch")], "gradient_clip_val": 0.5}
    return options, wrap(WarmedUp, "module")(), {"train_dataloaders": loader(20)}


SCRIPTS = warmed_up, classifier, autoencoder, gan, language_model, staged, backbone
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def fit(name, script, calls=None, ckpt_path=None, callbacks=lambda L: [], **more):
    L = package(name)
    L.seed_everything(0)
    wrap = (lambda cls, label: cls) if calls is None else (lambda cls, label: traced(cls, calls, label))
    options, model, data = script(L, wrap)
    added = [wrap(L.Callback, "callback")(), *options.pop("callbacks", []), *callbacks(L)]
    trainer = L.Trainer(**QUIET | options | more, callbacks=added)
    trainer.fit(model, **data, ckpt_path=ckpt_path)
    return trainer, model
