"""The table of strategies and features in docs/reference/strategies.md, cell by cell."""

import copy
import re

import pytest
import torch
from support import ROOT, assert_close, error_of, extended, plain_fit, rows, trainer
from torch import nn

from abreast.strategies import ContextParallelStrategy, ExpertParallelStrategy, TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.tasks import TENSOR_PLAN, Regression

RANKS = {"single": 1, "hsdp": 4}
NEED_A_DECLARATION = {
    "tensor_parallel": TensorParallelStrategy(TENSOR_PLAN),
    "context": ContextParallelStrategy(sequence_axis=0),
    "expert": ExpertParallelStrategy("net.blocks"),
}


class Task(Regression):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def loss(self, batch, batch_idx=0):
        return super().loss(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Job:
    """Trains under one strategy with a global batch of 8 that needs no accumulation, and compares."""

    def __init__(self, name, accelerator):
        self.name, self.accelerator = name, "xla" if "xla" in name else accelerator
        self.strategy = NEED_A_DECLARATION.get(name, name)
        self.trainer().connect()

    def trainer(self, **options):
        return trainer(strategy=self.strategy, accelerator=self.accelerator, **options)

    def fit(self, model, count=32, **options):
        run = self.trainer(**options)
        run.fit(model, rows(count, batch_size=8 // run.data_world_size))
        return run

    def compare(self, model, tolerance=1e-5, expected=None, count=32, **options):
        expected = expected or plain_fit(copy.deepcopy(model), rows(count, batch_size=8))
        weights = self.fit(model, count, **options).full_state_dict()
        if weights:
            assert_close({name: value.to(expected[name].dtype) for name, value in weights.items()}, expected, tolerance)
        return weights


class Typed(Task):
    def criterion(self, output, batch):
        self.dtypes = getattr(self, "dtypes", set()) | {output.dtype}
        return super().criterion(output, batch)


def precision(name, computed, stored, tolerance):
    def check(job):
        model, expected = Typed(), None
        if name == "64-true":
            doubles = [[inputs.double(), targets.double()] for inputs, targets, _ in rows(32, batch_size=8)]
            expected = plain_fit(Task().double(), doubles)
        weights = job.compare(model, tolerance, expected, precision=name)
        # DeepSpeed gives the float32 weights that it keeps beside the model's.
        assert all(value.dtype == (torch.float32 if "deepspeed" in job.name else stored) for value in weights.values())
        # A pipeline's earlier stages never get as far as the loss.
        assert getattr(model, "dtypes", {computed}) == {computed}

    return check


def float16(job):
    class Gentle(Typed):
        def criterion(self, output, batch):
            return super().criterion(output, batch) / 16

    job.compare(Gentle(), 1e-3, precision="16-mixed")

    class Overflowing(Task):
        """At step 0, the scaled gradient of one sample is too large for float16."""

        def criterion(self, output, batch):
            boost = 1e4 if self.global_step == 0 and 5 in batch[2] else 1
            return super().criterion(output, batch) * boost / 16

    class Reference(Task):
        def criterion(self, output, batch):
            return super().criterion(output, batch) / 16

    expected = plain_fit(Reference(), list(rows(32, batch_size=8))[1:])
    job.compare(Overflowing(), 1e-3, expected, precision="16-mixed", max_non_finite_steps=1)


def checkpointing(job):
    counts = []
    for enabled in False, True:
        model, calls = Task(), []
        expected = plain_fit(Task(), rows(32, batch_size=8))
        for block in model.net.blocks:
            block.up.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        job.compare(model, expected=expected, activation_checkpointing=enabled)
        counts.append(len(calls))
    # These two run a block more often in any case: for its trial, and in an expert's backward pass.
    assert counts[1] > counts[0] if job.name in ("context", "expert") else counts[1] == 2 * counts[0] > 0


def compiled(job):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    job.compare(Task(), compile="aot_eager", activation_checkpointing=True)
    assert counters["stats"]["unique_graphs"] > 0
    torch.compiler.reset()
    graphs, expected = [], plain_fit(Task(), rows(32, batch_size=8))
    job.compare(torch.compile(Task(), backend=lambda graph, _: graphs.append(graph) or graph), expected=expected)
    assert graphs


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        for _ in range(2):
            self.manual_backward(self.loss(batch) / 2)
        self.optimizers().step()


def manual(job):
    # 26 rows leave ranks idle in the last update.
    job.compare(Manual(), count=26)


def synced_batchnorm(job):
    model = Task()
    model.net.entry = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8))
    job.compare(model, count=28, sync_batchnorm=True)


def sparse(job):
    class Sparse(Task):
        def loss(self, batch, batch_idx=0):
            return self.criterion(self.net(batch[0] * self.table(batch[2] // 3)), batch)

    model = Sparse()
    model.table = nn.Embedding(20, 6, sparse=True)
    job.compare(model)


def strict(job):
    job.compare(Task(), find_unused_parameters=False)
    model = Task()
    model.net.blocks[1].spare = nn.Linear(2, 2, bias=False)
    assert ": net.blocks.1.spare.weight." in error_of(job.fit, model, find_unused_parameters=False)


def optimizers(job):
    for options in {"fused": True}, {"foreach": True}:

        class Adam(Task):
            def criterion(self, output, batch):
                return super().criterion(output * self.temperature, batch)

            def configure_optimizers(self, options=options):
                return torch.optim.AdamW(self.parameters(), 0.01, **options)

        model = Adam()
        model.temperature = nn.Parameter(torch.tensor(2.0))
        job.compare(model)


def lbfgs(job):
    class LineSearch(Manual):
        def training_step(self, batch, batch_idx):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)

    alone = LineSearch()
    optimizer = alone.configure_optimizers()
    batch = next(iter(rows(8, batch_size=8)))
    optimizer.step(lambda: (optimizer.zero_grad(), (loss := alone.loss(batch)).backward(), loss)[-1])
    job.compare(LineSearch(), expected=alone.state_dict(), count=8)


def unfreezing(job):
    class Thawing(Task):
        def on_update_end(self):
            self.net.blocks[0].requires_grad_(True)

    model, twin = Thawing(), Task()
    for each in model, twin:
        each.net.blocks[0].requires_grad_(False)
    optimizer = twin.configure_optimizers()
    for batch in rows(32, batch_size=8):
        optimizer.zero_grad()
        twin.loss(batch).backward()
        optimizer.step()
        twin.requires_grad_(True)
    job.compare(model, expected=twin.state_dict())


def generation(job):
    class Generating(Task):
        def predict_step(self, batch, batch_idx):
            state = batch[0]
            for _ in range(1 + 2 * batch_idx):
                state = self.net(state).repeat(1, 3).tanh()
            return state

    model = Generating()
    expected = [model.predict_step(batch, index).detach() for index, batch in enumerate(rows(11))]
    assert_close(job.trainer().predict(model, rows(11)), expected)


def placed(job):
    model = Task()
    model.net.hf_device_map = {"entry": 0, "blocks": 1, "head": "cpu"}
    job.compare(model)


FEATURES = {
    "32-true": precision("32-true", torch.float32, torch.float32, 1e-5),
    "64-true": precision("64-true", torch.float64, torch.float64, 1e-12),
    "bf16-mixed": precision("bf16-mixed", torch.bfloat16, torch.float32, 0.02),
    "bf16-true": precision("bf16-true", torch.bfloat16, torch.bfloat16, 0.03),
    "16-mixed": float16,
    "Activation checkpointing": checkpointing,
    "torch.compile": compiled,
    "Fused and foreach optimizers": optimizers,
    "Strict unused parameters": strict,
    "Manual optimization": manual,
    "Synchronised BatchNorm": synced_batchnorm,
    "Sparse gradients": sparse,
    "LBFGS": lbfgs,
    "Unfreezing during a fit": unfreezing,
    "generate()": generation,
    "A model placed by its user": placed,
}
# What the refusal must say.
REASONS = {
    "64-true": "has no float64",
    "16-mixed": "XLA has no precision",
    "torch.compile": "cannot run compiled layers|XLA compiles every step",
    "Fused and foreach optimizers": "XLA fuses",
    "Unfreezing during a fit": "none can be unfrozen",
    "Manual optimization": "cannot do manual optimization",
    "Synchronised BatchNorm": "cannot synchronise BatchNorm",
    "Sparse gradients": "Sparse gradients cannot be sharded|XLA has no sparse",
    "LBFGS": "cannot be sharded|cannot do manual optimization",
    "generate()": "can run a pipelined model once",
    "A model placed by its user": "already spread over devices",
}


def read_table():
    text = (ROOT / "docs/reference/strategies.md").read_text(encoding="utf-8").replace("`", "")
    columns = {}
    for table in re.findall(r"^\| Feature .*?\n\n", text, re.MULTILINE | re.DOTALL):
        (_, *names), _, *lines = (
            [c.strip() for c in line.strip("|").split("|")] for line in table.strip().splitlines()
        )
        columns |= {name: {row[0]: row[1 + column] for row in lines} for column, name in enumerate(names)}
    return columns


def check_column(name, cells, accelerator="cpu"):
    assert set(cells) == set(FEATURES)
    for feature, cell in cells.items():
        try:
            if cell == "yes":
                FEATURES[feature](Job(name, accelerator))
            else:
                assert cell == "no"
                message = error_of(FEATURES[feature], Job(name, accelerator))
                assert re.search(REASONS[feature], message), message
        except BaseException as error:
            raise AssertionError(f"{name}, {feature}: {cell}") from error


BUILT_IN = ["single", "ddp", "dp", "fsdp", *map(extended, ["ddp_sharded", "hsdp", "pipeline", *NEED_A_DECLARATION])]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_table_is_true(name):
    run_ranks(check_column, RANKS.get(name, 2), name, read_table()[name], timeout=240)
