"""Jobs for `exact=True`, with sizes that fill no vector and divide among no ranks. Each yields all that it has made."""

import hashlib
import warnings
from pathlib import Path

import torch
import torchmetrics
from support import trainer
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.callbacks import Callback, GradientNormMonitor, WeightAveraging
from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format.manifest import read_manifest
from abreast.checkpoint.reader import Checkpoint
from abreast.strategies import FSDPStrategy, MeshStrategy
from abreast.utils.nested import leaves

VOCABULARY, LENGTH = 37, 7


def tokens(count, batch_size=3, **options):
    generator = torch.Generator().manual_seed(count)
    rows = (torch.randint(VOCABULARY, (count, 1), generator=generator) + torch.arange(LENGTH + 1)) % VOCABULARY
    lengths = torch.randint(2, LENGTH + 1, (count, 1), generator=generator)
    labels = rows[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths, -100)
    return DataLoader(TensorDataset(rows[:, :-1], labels), batch_size, **options)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 1, 0.1, batch_first=True)
        self.up, self.down, self.dropout = (
            nn.Linear(width, 2 * width + 1),
            nn.Linear(2 * width + 1, width),
            nn.Dropout(0.1),
        )

    def forward(self, hidden, context):
        normed = self.norm(hidden)
        hidden = hidden + self.attention(normed, normed, normed, need_weights=False)[0] * context.sigmoid()
        return self.down(self.dropout(functional.gelu(self.up(hidden + context)))) + hidden


class Language(abreast.Module):
    """Has dropout, tied weights, a scalar parameter, weights by token, and a tensor that all blocks read twice."""

    def __init__(self, width=22, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head, self.temperature = nn.Linear(width, VOCABULARY), nn.Parameter(torch.tensor(0.3))
        self.head.weight = self.embedding.weight

    def encode(self, hidden, index):
        context = hidden
        for block in self.blocks:
            hidden = block(hidden, context)
        return hidden

    def loss(self, batch, index):
        logits = self.head(self.encode(self.embedding(batch[0]), index)) * self.temperature
        return functional.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten())

    def batch_weight(self, batch):
        return (batch[1] != -100).sum() / 3

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.log("loss", loss)
        self.log("total", loss * 0.1, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.log("val_loss", loss)
        self.log("val_worst", loss, reduce_fx="max")

    def on_update_end(self):
        self.log("of_a_hook", self.trainer.run_state.loss if self.trainer.run_state.loss is not None else 0.0)
        self.log("updates", 1, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def with_optimizer(make):
    return type("WithOptimizer", (Language,), {"configure_optimizers": lambda self: make(list(self.parameters()))})


def muon(parameters):
    matrices, others = [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]
    return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(others, 0.01)]


class Branching(Language):
    """Each micro-batch runs some of the blocks, in an order of its own, and perhaps one of them twice."""

    def encode(self, hidden, index):
        for place in torch.randint(len(self.blocks), (1 + index % 3,), device="cpu").tolist():
            hidden = self.blocks[place](hidden, hidden)
        return hidden


class Reentrant(Language):
    """The first block gets its gradient in three nested backward passes."""

    def encode(self, hidden, index):
        for block in self.blocks[0], *self.blocks, self.blocks[0]:
            hidden = checkpoint(block, hidden, hidden, use_reentrant=True) if self.training else block(hidden, hidden)
        return hidden


class Faulty(Language):
    """Skips batches, has one of weight 0, and one update that is dropped."""

    def training_step(self, batch, batch_idx):
        if batch_idx % 4 == 0:
            return None
        loss = super().training_step(batch, batch_idx)
        return {"loss": loss * (torch.nan if batch_idx == 6 else 1), "weight": 0.7 * (batch_idx % 7)}


class Normalised(Language):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.BatchNorm1d(LENGTH), nn.BatchNorm1d(LENGTH, momentum=None)])
        self.instance = nn.InstanceNorm1d(LENGTH, track_running_stats=True)

    def encode(self, hidden, index):
        for norm in *self.norms, self.instance, *self.norms[: index % 3]:
            hidden = norm(hidden * 2 + 1)
        return super().encode(hidden, index)


class Convolved(Language):
    def __init__(self):
        super().__init__()
        self.filters = nn.Sequential(nn.Conv2d(1, 5, 3, padding=1), nn.Conv2d(5, 1, 3, padding=1))
        self.filters.to(memory_format=torch.channels_last)

    def encode(self, hidden, index):
        return super().encode(self.filters(hidden[:, None])[:, 0], index)


class Stock(Language):
    """torch's own layers take another path in evaluation unless they have hooks."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(22, 2, 31, batch_first=True) for _ in range(2))

    def encode(self, hidden, index):
        return self.blocks[1](self.blocks[0](hidden))


class Unfreezing(Language):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)

    def on_update_end(self):
        self.blocks[1].requires_grad_(self.global_step >= 2)


class ClipsByHand(Language):
    def __init__(self):
        super().__init__()
        self.temperature.requires_grad_(False)

    def on_before_optimizer_step(self, optimizer):
        norm = nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        self.log("own_norm", norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


class Measured(Language):
    def __init__(self):
        super().__init__()
        self.mean, self.errors = (
            torchmetrics.MeanMetric(),
            torchmetrics.MetricCollection(
                [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError(), torchmetrics.SpearmanCorrCoef()]
            ),
        )

    def training_step(self, batch, batch_idx):
        self.mean(loss := super().training_step(batch, batch_idx))
        self.log("mean", self.mean)
        return loss

    def validation_step(self, batch, batch_idx):
        self.errors.update(self.embedding(batch[0]).mean(-1).flatten(), batch[0].flatten() / 7)
        self.log_dict(self.errors)


class Sparse(Language):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 22, sparse=True)

    def configure_optimizers(self):
        dense = [p for p in self.parameters() if p is not self.embedding.weight]
        return [torch.optim.SparseAdam(self.embedding.parameters(), 0.01), torch.optim.AdamW(dense, 0.01)]


class Manual(Language):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch, batch_idx))
            self.log("loss", loss)
            return loss

        self.optimizers().step(closure)


class Wide(Language):
    """Has tensors that kernels split among threads."""

    def __init__(self):
        super().__init__(width=150, depth=2)


def by_layer(strategy):
    policy = lambda name, layer: name.endswith(("attention", "up", "down", "blocks.1"))  # noqa: E731
    return FSDPStrategy(wrap_policy=policy) if strategy == "fsdp" else strategy


# Each shape is compiled by itself, which takes long.
ONE_SHAPE = {"limit_train_batches": 20, "limit_val_batches": 6}
# By name: the Module's class, and the Trainer's options. A function among them takes the strategy's name.
JOBS = {
    "plain": (Language, {}),
    "bf16-mixed": (Language, {"precision": "bf16-mixed"}),
    "bf16-true": (Language, {"precision": "bf16-true"}),
    "16-mixed": (Language, {"precision": "16-mixed"}),
    "64-true": (Language, {"precision": "64-true"}),
    "idle ranks": (Language, {"micro_batches_per_step": 2, "max_steps": 4}),
    "no clipping": (Language, {"gradient_clip_val": None}),
    "recomputed": (Language, {"activation_checkpointing": True, "precision": "bf16-mixed"}),
    "averaged": (Language, {"callbacks": lambda _: [WeightAveraging(0.9)]}),
    "other units": (Language, {"strategy": by_layer}),
    "replicated on a mesh": (
        Language,
        {"strategy": lambda name: MeshStrategy(shard_size=1) if name == "ddp" else name},
    ),
    "SGD": (with_optimizer(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True)), {}),
    "SGD in bf16": (with_optimizer(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)), {"precision": "bf16-true"}),
    "foreach AdamW": (with_optimizer(lambda p: torch.optim.AdamW(p, 0.01, foreach=True)), {}),
    "RMSprop": (with_optimizer(lambda p: torch.optim.RMSprop(p, 0.001, momentum=0.9)), {}),
    "Adafactor": (with_optimizer(lambda p: torch.optim.Adafactor(p, 0.01)), {}),
    "Muon": (with_optimizer(muon), {"precision": "bf16-mixed"}),
    "branches": (Branching, {}),
    "branches in bf16": (Branching, {"precision": "bf16-mixed"}),
    "reentrant": (Reentrant, {}),
    "skipped and dropped": (Faulty, {}),
    "running statistics": (Normalised, {}),
    "channels last": (Convolved, {}),
    "stock layers": (Stock, {}),
    "unfrozen": (Unfreezing, {}),
    "clipped by hand": (ClipsByHand, {"gradient_clip_val": None}),
    "torchmetrics": (Measured, {}),
    "sparse": (Sparse, {"strategy": lambda name: name.replace("fsdp", "ddp").replace("hsdp", "ddp")}),
    "manual": (Manual, {"micro_batches_per_step": 1, "max_steps": 4}),
    "threads": (Wide, {"exact_threads": 2, "max_steps": 3, "callbacks": lambda _: [WeightAveraging(0.9)]}),
    "compiled": (Language, {"compile": True, "limit_val_batches": 6}),
    "compiled in bf16": (
        Language,
        {"compile": True, "precision": "bf16-mixed", "activation_checkpointing": True} | ONE_SHAPE,
    ),
}


class Reports(Callback):
    def __init__(self):
        self.seen = []

    def on_report(self, trainer, module, span, metrics):
        self.seen.append((span, trainer.global_step, {name: value.hex() for name, value in sorted(metrics.items())}))


def hash_of(tensor):
    values = tensor.detach().cpu().contiguous()
    return hashlib.sha256(values.view(-1).view(torch.uint8).numpy().tobytes()).hexdigest()


def newest_checkpoint(root):
    folder = runs.checkpoints_in(runs.runs_under(Folder.at(root))[-1])[-1]
    return Checkpoint(folder, read_manifest(folder))


def saved_tensors(root):
    """A hash of each weight, buffer and piece of optimizer state in the run's newest checkpoint."""
    saved = newest_checkpoint(root)
    nodes = dict(saved.manifest["model"])
    for place, optimizer in enumerate(saved.manifest["optimizers"]):
        nodes |= {f"optimizer {place}, {name}": node for name, node in optimizer["state"].items()}
    return {
        name: [
            hash_of(leaf)
            for leaf in leaves(dict(sorted(value.items())) if type(value) is dict else value)
            if torch.is_tensor(leaf)
        ]
        for name, value in saved.decode(nodes).items()
    }


def fit(module, root, strategy, callbacks=(), **options):
    """What an exact fit logs, saves and ends with."""
    reports = Reports()
    defaults = {"max_steps": 7, "micro_batches_per_step": 5, "gradient_clip_val": 0.5, "log_every_n_steps": 3}
    callbacks = [reports, GradientNormMonitor(), *callbacks]
    job = trainer(
        **{"exact": True, **defaults, **options}, strategy=strategy, callbacks=callbacks, default_root_dir=root
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job.fit(module, tokens(67, shuffle=True), tokens(20), ckpt_path="last")
    return {"digest": job.digest, "reports": reports.seen, "saved": saved_tensors(root)}


def run_job(name, strategy, root, **changes):
    kind, options = JOBS[name]
    options = {"strategy": strategy} | {key: v(strategy) if callable(v) else v for key, v in options.items()}
    torch.manual_seed(0)
    return fit(kind(), root, **options | changes)


def run_jobs(names, strategy, root, accelerator="cpu"):
    return {name: run_job(name, strategy, Path(root) / name, accelerator=accelerator) for name in names}


def differences(one, other):
    """Where two results of `fit` differ. Empty if they are the same."""
    saved = [name for name in one["saved"] | other["saved"] if one["saved"].get(name) != other["saved"].get(name)]
    reports = [(own, others) for own, others in zip(one["reports"], other["reports"], strict=True) if own != others]
    return saved[:3] + reports[:1] + ["digest"] * (one["digest"] != other["digest"])
