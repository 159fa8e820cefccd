"""Other people's optimizers and schedulers: the manual's table, and each way in which one can be unusual."""

import contextlib
import functools
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from optimizer_matrix import (
    FULL,
    NO,
    NOISY,
    YES,
    Task,
    check_column,
    documented,
    in_development,
    outcome,
    outcomes,
    over_all,
    scheduled,
)
from support import Linear, assert_close, error_of, extended, recorded_warnings, rows, trainer
from torch.optim import SGD, Optimizer, lr_scheduler

from abreast.strategies import AutoStrategy, FSDPStrategy, PipelineStrategy, TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.tasks import TENSOR_PLAN, Branching


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        ("fsdp", 2),
        *(extended(name, 2) for name in ("ddp", "dp", "ddp_sharded", "tensor_parallel", "pipeline")),
        extended("hsdp", 4),
    ],
)
def test_the_table_is_true(strategy, ranks):
    check_column(in_development, strategy, ranks, NOISY)


def test_the_table_names_nothing_that_is_not_run():
    # timm's rows run in the ecosystem's environment.
    assert {name for name in documented("ddp") if not name.startswith("timm.")} == set(in_development())


class Plain(Optimizer):
    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    def used(self):
        return [p for group in self.param_groups for p in group["params"] if p.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.used():
            parameter -= self.param_groups[0]["lr"] * self.direction(parameter)


class RowWise(Plain):
    def direction(self, parameter):
        return parameter.grad / (parameter.grad.norm(dim=0) + 0.1)


class GlobalNorm(Plain):
    """Only above a limit, which small gradients never reach."""

    def step(self, closure=None):
        self.norm = float(torch.stack([parameter.grad.norm() for parameter in self.used()]).norm())
        super().step()

    def direction(self, parameter):
        return parameter.grad / max(1, self.norm)


class Langevin(Plain):
    def direction(self, parameter):
        return parameter.grad + 0.1 * torch.randn_like(parameter)


class SetsData(Plain):
    def step(self, closure=None):
        for parameter in self.used():
            parameter.data = parameter.data - 0.05 * parameter.grad


class DeclaredElementwise(SetsData):
    is_elementwise = True


class DeclaredCoupled(GlobalNorm):
    """On large parameters alone, which no probe has."""

    is_elementwise = False

    def step(self, closure=None):
        self.norm = 10 * sum(float(parameter.grad.norm()) for parameter in self.used() if parameter.numel() > 64)
        Plain.step(self)


class KeepsGradient(Plain):
    """Holds the last step's gradient itself, and not a copy."""

    def direction(self, parameter):
        before = self.state[parameter].get("gradient", 0)
        self.state[parameter]["gradient"] = parameter.grad
        return 2 * parameter.grad - before


class CountsInAnAttribute(Plain):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        super().step()

    def direction(self, parameter):
        return parameter.grad / self.steps


class KeyedById(Plain):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.matrices = {id(p) for p in self.param_groups[0]["params"] if p.ndim == 2}
        self.means = {}

    def direction(self, parameter):
        mean = self.means[id(parameter)] = 0.5 * self.means.get(id(parameter), 0) + parameter.grad
        return mean.sign() * 0.1 if id(parameter) in self.matrices else mean


class Flagged(Plain):
    """Reads a flag for every parameter from its state, and another from the parameter."""

    def __init__(self, parameters):
        super().__init__(parameters)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["fast"] = parameter.ndim == 2

    def used(self):
        assert all("fast" in self.state[parameter] for parameter in self.param_groups[0]["params"])
        return super().used()

    def direction(self, parameter):
        return parameter.grad * (1 + self.state[parameter]["fast"])


class NoCheckForNone(Plain):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.05 * parameter.grad / parameter.grad.norm()


class Wrapper(Optimizer):
    """As Lookahead is often written: its `state_dict` forgets the slow weights, which it makes when it is built."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = {p: {"slow": p.detach().clone()} for p in inner.param_groups[0]["params"]}
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for parameter, state in self.state.items() if self.count % 4 == 0 else ():
            parameter.copy_(state["slow"].lerp_(parameter, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class HoldsTheModel(RowWise):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.model = model


class WarmUp(lr_scheduler.LRScheduler):
    """Holds the scheduler that takes over from it."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 7)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


def unusual():
    simple = RowWise, GlobalNorm, Langevin, SetsData, DeclaredElementwise, KeepsGradient, CountsInAnAttribute
    return {
        kind.__name__: over_all(kind) for kind in (*simple, DeclaredCoupled, KeyedById, Flagged, NoCheckForNone)
    } | {
        "Wrapper": lambda task: Wrapper(SGD(task.parameters(), 0.05, momentum=0.9)),
        "HoldsTheModel": HoldsTheModel,
        "WarmUp": scheduled(WarmUp),
    }


COUPLED = dict.fromkeys(
    ["GlobalNorm", "DeclaredCoupled", "Langevin", "KeyedById", "NoCheckForNone", "Wrapper", "HoldsTheModel"], FULL
)
OTHER_THAN_YES = {
    "single": {},
    "ddp": {},
    "ddp_sharded": COUPLED,
    "fsdp": COUPLED | {"HoldsTheModel": NO},
    "tensor_parallel": COUPLED | {"HoldsTheModel": NO},
    "pipeline": COUPLED | {"HoldsTheModel": NO, "Wrapper": NO},
}


@pytest.mark.parametrize(
    "strategy", ["single", "ddp_sharded", *map(extended, ["ddp", "fsdp", "tensor_parallel", "pipeline"])]
)
def test_each_kind_of_optimizer_is_right_or_refused(strategy):
    found = run_ranks(outcomes, 1 if strategy == "single" else 2, unusual, strategy, ["Langevin"], timeout=200)
    assert found[0] == dict.fromkeys(unusual(), YES) | OTHER_THAN_YES[strategy]


def test_state_that_linalg_leaves_transposed_resumes_bit_for_bit(tmp_path):
    assert outcome(over_all(pytorch_optimizer.SOAP, lr=0.01, precondition_frequency=2), "single", tmp_path) == YES


class Muon(Branching):
    """Whole updates leave some of its matrices out."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.double()

    def configure_optimizers(self):
        matrices, rest = ([p for p in self.parameters() if (p.ndim == 2) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, 0.01)]


def muon_until(steps, strategy, root):
    options = {"global_batch_size": 12, "precision": "64-true", "gradient_clip_val": 0.5}
    job = trainer(strategy=strategy, default_root_dir=root, max_steps=steps, **options)
    job.fit(Muon(), rows(38), ckpt_path="last")
    return job.full_state_dict()


@pytest.mark.extended
def test_muon_moves_between_layouts(tmp_path):
    layouts = [
        ("fsdp", 3),
        ("ddp_sharded", 2),
        (TensorParallelStrategy(TENSOR_PLAN, size=2, fsdp=True), 4),
        (PipelineStrategy(["net.blocks.1"], fsdp=True), 4),
        (FSDPStrategy(cpu_offload=True), 2),
    ]
    for place, (strategy, ranks) in enumerate(layouts, start=1):
        moved = run_ranks(muon_until, ranks, 2 * place, strategy, tmp_path / "moved")[0]
    assert_close(moved, muon_until(10, "single", tmp_path / "whole"), 1e-9)


class Sharpness(Task):
    automatic_optimization = False

    def __init__(self, with_closure):
        super().__init__(lambda task: pytorch_optimizer.SAM(task.parameters(), SGD, lr=0.05, momentum=0.9))
        self.with_closure = with_closure

    def step_on(self, batch, optimizer, backward):
        def closure():
            backward(loss := self.loss(batch, 0))
            return loss

        optimizer.zero_grad()
        closure()
        if self.with_closure:
            optimizer.step(closure)
        else:
            optimizer.first_step(zero_grad=True)
            closure()
            optimizer.second_step(zero_grad=True)

    def training_step(self, batch, batch_idx):
        self.step_on(batch, self.optimizers(), self.manual_backward)


def check_sam(strategy):
    for with_closure in True, False:
        twin = Sharpness(with_closure)
        optimizer = twin.make(twin)
        for batch in rows(26, batch_size=8):
            twin.step_on(batch, optimizer, torch.Tensor.backward)
        job = trainer(strategy=strategy)
        job.fit(Sharpness(with_closure), rows(26))
        if weights := job.full_state_dict():
            assert_close(weights, twin.state_dict())


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_sam_with_a_closure_and_with_two_steps(strategy):
    run_ranks(check_sam, 2, strategy)


class Averaging(RowWise):
    def direction(self, parameter):
        self.state[parameter].setdefault("mean", parameter.detach().clone()).lerp_(parameter, 0.5)
        return parameter.grad

    @torch.no_grad()
    def swap(self):
        for parameter, state in self.state.items():
            kept = parameter.clone()
            parameter.copy_(state["mean"])
            state["mean"] = kept

    @contextlib.contextmanager
    def averaged(self):
        self.swap()
        yield
        self.swap()


class SwapsInAStep(Task):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.optimizers().swap()


def averaged_after_the_fit(strategy):
    job = trainer(strategy=strategy, global_batch_size=8)
    job.fit(Task(over_all(Averaging)), rows(24))
    with job.optimizers[0].averaged():
        found = [job.full_state_dict()]
    if strategy == "fsdp":
        message = error_of(trainer(strategy=strategy).fit, SwapsInAStep(over_all(Averaging)), rows(8))
        assert "Call it in a hook that all ranks run" in message
    return [*found, job.full_state_dict()]


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_an_optimizer_sets_weights_after_the_fit_as_in_one_process(strategy):
    assert_close(run_ranks(averaged_after_the_fit, 2, strategy)[0], averaged_after_the_fit("single"))


def chosen_by_auto():
    job = trainer(strategy=AutoStrategy(memory_gb=1e-6), global_batch_size=8)
    job.fit(Task(over_all(GlobalNorm)), rows(24))
    return job.strategy.name, job.full_state_dict()


@pytest.mark.filterwarnings("ignore:Training this model")
def test_what_auto_picks_for_a_model_that_does_not_fit_gives_the_same_result():
    name, weights = run_ranks(chosen_by_auto, 2)[0]
    assert name in ("ddp_sharded", "fsdp")
    assert_close(weights, chosen_by_auto()[1])


def built_differently(strategy):
    rank = torch.distributed.get_rank()

    def message(make):
        return error_of(trainer(strategy=strategy).fit, Task(make), rows(8))

    assert "lr in group 0 of optimizer 0 (SGD) is 0.1 on rank 0 and 0.2 on rank 1" in message(
        over_all(SGD, lr=0.1 * (1 + rank))
    )
    assert "betas in group 0" in message(over_all(torch.optim.Adam, betas=(0.9, 0.9 + rank / 100)))
    warm_up = 10 + rank
    by_function = scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warm_up)))
    assert "warm_up is 10 on rank 0 and 11 on rank 1" in message(by_function)
    # As from a set, whose order differs between processes.
    job = trainer(strategy=strategy, global_batch_size=8)
    job.fit(Task(lambda task: SGD(list(task.parameters())[:: 1 - 2 * rank], 0.1)), rows(24))
    return job.full_state_dict()


@pytest.mark.parametrize("strategy", ["ddp_sharded", extended("fsdp"), extended("pipeline")])
def test_other_settings_on_one_rank_are_refused_and_another_order_is_not(strategy):
    alone = trainer(global_batch_size=8)
    alone.fit(Task(over_all(SGD, lr=0.1)), rows(24))
    assert_close(run_ranks(built_differently, 2, strategy)[0], alone.full_state_dict())


class KeepsAFunction(RowWise):
    def direction(self, parameter):
        self.state[parameter]["rule"] = functools.partial(torch.mul, other=2)
        return parameter.grad


def named_at_the_first_save(strategy, root):
    job = trainer(strategy=strategy, default_root_dir=root, max_epochs=3)
    return error_of(job.fit, Task(over_all(KeepsAFunction)), rows(8)), job.current_epoch


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp_sharded", 2)])
def test_state_that_cannot_be_saved_is_named_at_the_first_save(tmp_path, strategy, ranks):
    for message, epoch in run_ranks(named_at_the_first_save, ranks, strategy, tmp_path):
        assert "KeepsAFunction keeps a partial in its state" in message
        assert epoch == 1
    with recorded_warnings() as messages:
        trainer(max_steps=0).fit(Task(over_all(KeepsAFunction)), rows(8), ckpt_path=tmp_path)
    assert any("lacks some state" in message for message in messages)


class KeepsAFile(RowWise):
    def step(self, closure=None):
        self.lines = iter(Path(__file__).read_text().splitlines())
        super().step()


def test_an_attribute_that_cannot_be_saved_gets_a_warning(tmp_path):
    with recorded_warnings() as messages:
        trainer(default_root_dir=tmp_path).fit(Task(over_all(KeepsAFile)), rows(8))
    assert ["KeepsAFile.lines, which a checkpoint cannot hold" in message for message in messages] == [True]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4), "first epoch trains at a learning rate of 0."),
        (lambda o: lr_scheduler.LinearLR(o, 0.01), "first epoch trains at a learning rate of 0.001"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 8), "is built for 8 steps, where this run has 2 epoch(s)"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 2), None),
        (lambda o: {"scheduler": lr_scheduler.LinearLR(o, 0.01), "interval": "epoch"}, None),
    ],
)
def test_a_schedule_for_steps_that_is_stepped_by_epoch_gets_a_warning(make, words):
    class Ported(Linear):
        def configure_optimizers(self):
            return (optimizer := super().configure_optimizers()), make(optimizer)

    with recorded_warnings() as messages:
        trainer(max_epochs=2).fit(Ported(), rows(16))
    assert [words in message and "'interval': 'step'" in message for message in messages] == [True] * bool(words)
