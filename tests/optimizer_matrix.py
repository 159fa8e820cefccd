"""Other people's optimizers and schedulers under any strategy, against a plain loop and across a resume."""

import copy
import functools
import re
import tempfile
import warnings
from pathlib import Path

import torch
from resuming import checkpoint_at
from support import ROOT, recorded_warnings, rows, trainer

import abreast
from abreast.callbacks import ModelCheckpoint
from abreast.strategies import TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.tasks import TENSOR_PLAN, Regression

# 5 updates of 2 batches in an epoch. Sums of two gradients with equal weights round alike on every layout, which
# Muon's bfloat16 and the optimizers that take a sign would otherwise magnify.
ROWS, UPDATE_SIZE, STEPS, RESUMED_AT = 40, 2, 9, 7
# The outcomes of a cell: right with the state divided, right with all of it on every rank, and refused by name.
YES, FULL, NO = "yes", "full", "no"


class Task(Regression):
    """`make` gives an optimizer, or one and its scheduler."""

    def __init__(self, make):
        torch.manual_seed(0)
        super().__init__()
        self.make = make

    def matrices(self):
        return [parameter for parameter in self.parameters() if parameter.ndim == 2]

    def vectors(self):
        return [parameter for parameter in self.parameters() if parameter.ndim < 2]

    def configure_optimizers(self):
        made = self.make(self)
        optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
        return {"optimizer": optimizer, "lr_scheduler": scheduler and {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self):
        switch(self.optimizers(), "train")

    def on_train_end(self):
        switch(self.optimizers(), "eval")


def switch(optimizer, mode):
    """Schedule-free optimizers have other weights for evaluation."""
    getattr(optimizer, mode, lambda: None)()


def plain_loop(make, dtype):
    task = Task(make).to(dtype)
    configured = task.configure_optimizers()
    optimizer, schedule = configured["optimizer"], configured["lr_scheduler"]
    batches = [(x.to(dtype), y.to(dtype)) for x, y, _ in rows(ROWS)] * 2
    switch(optimizer, "train")
    for step in range(STEPS):
        task.zero_grad()
        for batch in batches[step * UPDATE_SIZE : (step + 1) * UPDATE_SIZE]:
            (task.loss(batch, 0) / UPDATE_SIZE).backward()
        optimizer.step()
        if schedule:
            scheduler = schedule["scheduler"]
            scheduler.step_update(step + 1) if hasattr(scheduler, "step_update") else scheduler.step()
    switch(optimizer, "eval")
    return task.state_dict()


def fit(make, strategy, root, ckpt_path=None, **options):
    job = trainer(
        strategy=copy.copy(strategy),
        default_root_dir=root,
        max_steps=STEPS,
        micro_batches_per_step=UPDATE_SIZE,
        callbacks=ModelCheckpoint(every_n_train_steps=RESUMED_AT),
        **options,
    )
    job.fit(Task(make), rows(ROWS), ckpt_path=ckpt_path)
    return job.full_state_dict()


def outcome(make, strategy, root, *, draws_noise=False, **options):
    """What becomes of one optimizer. Anything but the three outcomes is an `AssertionError`."""
    # Cut layers and slices of a batch sum in another order.
    dtype = torch.float64 if strategy in ("tensor_parallel", "dp", "xla", "xla_fsdp") else torch.float32
    options |= {"precision": "64-true"} if dtype == torch.float64 else {}
    chosen = TensorParallelStrategy(TENSOR_PLAN) if strategy == "tensor_parallel" else strategy
    with recorded_warnings() as messages:
        try:
            whole = fit(make, chosen, root / "whole", **options)
        except abreast.ConfigurationError as error:
            assert re.search(r"Use (strategy=)?'", str(error)), error
            return NO
    resumed = fit(make, chosen, root / "resumed", checkpoint_at(root / "whole", RESUMED_AT), **options)
    if whole:
        torch.testing.assert_close(dict(resumed), dict(whole), rtol=0, atol=0, msg=lambda text: f"resumed: {text}")
        if draws_noise:
            # No plain loop is seeded as a run is.
            expected = fit(make, "single", tempfile.mkdtemp(dir=root), **options)
        else:
            expected = plain_loop(make, dtype)
        assert all(value.isfinite().all() for value in expected.values())
        assert any(not torch.equal(value, expected[name].float()) for name, value in Task(make).state_dict().items())
        torch.testing.assert_close(dict(whole), dict(expected), rtol=0, atol=1e-5)
    return FULL if any("every rank keeps all of its state" in message for message in messages) else YES


def outcomes(makers, strategy, noisy=(), **options):
    """On each rank, for all the optimizers in one launch."""
    found = {}
    warnings.simplefilter("ignore")
    for place, (name, make) in enumerate(makers().items()):
        try:
            found[name] = outcome(make, strategy, Path(str(place)).absolute(), draws_noise=name in noisy, **options)
        except Exception as error:
            raise AssertionError(f"{name} under {strategy}: {error}") from error
    return found


def documented(strategy):
    """The manual's outcome for each optimizer and scheduler, by the names in its table."""
    text = (ROOT / "docs/guides/optimizers.md").read_text(encoding="utf-8")
    (table,) = re.findall(r"^\| Package .*?\n\n", text, re.MULTILINE | re.DOTALL)
    headings, _, *lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.strip().splitlines())
    family = re.sub(r"_stage_\d", "", strategy)
    column = next((place for place, heading in enumerate(headings) if f"`{family}`" in heading), None)

    def for_its_stage(cell):
        usual, _, exception = cell.partition("; ")
        return exception.split()[0] if exception and exception[-1] == strategy[-1] else usual

    return {
        f"{line[0]}.{name}": YES if column is None else for_its_stage(line[column])
        for line in lines
        for name in re.findall(r"`(\w+)`", line[1])
    }


def check_column(makers, strategy, ranks, noisy=(), **options):
    found = run_ranks(functools.partial(outcomes, **options), ranks, makers, strategy, noisy, timeout=280)
    expected = documented(strategy)
    # Only rank 0 shows the warning that tells "full" from "yes".
    wrong = {name: cell for name, cell in found[0].items() if cell != expected.get(name)}
    assert not wrong, wrong


def over_all(kind, **options):
    return lambda task: kind(task.parameters(), **options)


def scheduled(make_scheduler):
    def make(task):
        optimizer = torch.optim.SGD(task.parameters(), 0.1, momentum=0.9)
        return optimizer, make_scheduler(optimizer)

    return make


def from_torch():
    optim, schedulers = torch.optim, torch.optim.lr_scheduler

    def parts(optimizer):
        return [schedulers.LinearLR(optimizer, 0.1, total_iters=4), schedulers.CosineAnnealingLR(optimizer, 8)]

    usual = {name: over_all(getattr(optim, name), lr=0.01) for name in ("SGD", "AdamW", "NAdam", "RMSprop", "Adagrad")}
    makers = usual | {
        "Muon": lambda task: optim.Muon(task.matrices(), lr=0.02),
        "Adafactor": over_all(optim.Adafactor),
        "OneCycleLR": scheduled(lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, STEPS + 1)),
        "SequentialLR": scheduled(lambda optimizer: schedulers.SequentialLR(optimizer, parts(optimizer), [4])),
        "ChainedScheduler": scheduled(lambda optimizer: schedulers.ChainedScheduler(parts(optimizer))),
    }
    return {f"torch.{name}": make for name, make in makers.items()}


NOISY = ("pytorch_optimizer.Kron", "timm.Kron")


def in_development():
    """Those whose packages are in the development environment."""
    import madgrad
    import prodigyopt
    import pytorch_optimizer as collection
    import schedulefree
    from transformers import optimization

    def muon(task):
        return collection.Muon(
            [{"params": task.matrices(), "use_muon": True}, {"params": task.vectors(), "use_muon": False}], lr=0.02
        )

    def galore(task):
        low_rank = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
        return collection.GaLore([{"params": task.matrices(), **low_rank}, {"params": task.vectors()}], lr=0.01)

    def sgd(task):
        return torch.optim.SGD(task.parameters(), 0.05)

    return from_torch() | {
        "transformers.Adafactor": over_all(optimization.Adafactor),
        "transformers.get_cosine_schedule_with_warmup": scheduled(
            lambda optimizer: optimization.get_cosine_schedule_with_warmup(optimizer, 3, STEPS)
        ),
        **{
            f"pytorch_optimizer.{name}": over_all(getattr(collection, name), lr=0.01)
            for name in ("Lion", "Lamb", "SM3", "Ranger", "ScalableShampoo", "Kron")
        },
        "pytorch_optimizer.Muon": muon,
        "pytorch_optimizer.GaLore": galore,
        "pytorch_optimizer.DAdaptAdam": over_all(collection.DAdaptAdam, d0=1e-3, growth_rate=1.5),
        "pytorch_optimizer.Lookahead": lambda task: collection.Lookahead(
            torch.optim.Adam(task.parameters(), 0.01), k=4
        ),
        "pytorch_optimizer.CosineAnnealingWarmupRestarts": scheduled(
            lambda optimizer: collection.CosineAnnealingWarmupRestarts(optimizer, 5, max_lr=0.1, warmup_steps=2)
        ),
        "prodigyopt.Prodigy": over_all(prodigyopt.Prodigy, d0=1e-3),
        "schedulefree.AdamWScheduleFree": over_all(schedulefree.AdamWScheduleFree, lr=0.01),
        "schedulefree.SGDScheduleFree": over_all(schedulefree.SGDScheduleFree, lr=0.1),
        "schedulefree.ScheduleFreeWrapper": lambda task: schedulefree.ScheduleFreeWrapper(sgd(task)),
        "madgrad.MADGRAD": over_all(madgrad.MADGRAD),
        "madgrad.MirrorMADGRAD": over_all(madgrad.MirrorMADGRAD),
    }
