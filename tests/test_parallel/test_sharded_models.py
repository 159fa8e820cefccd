"""Models and hooks as people write them, where the weights are divided: as one process, or refused by name."""

import copy
import re

import pytest
import torch
import transformers
from resuming import interrupted
from support import assert_close, error_of, extended, recorded_warnings, rows, trainer
from torch import nn
from torch.ao.quantization import default_per_channel_weight_fake_quant
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import abreast
from abreast.strategies import PipelineStrategy, TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.tasks import TENSOR_PLAN, Block, Regression

# In updates of 2 batches, the last of which leaves a rank idle.
ROWS = 28


class Task(Regression):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.build()

    def build(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, momentum=0.9)


def plain_loop(kind):
    task = kind()
    optimizer, batches = task.configure_optimizers(), list(rows(ROWS))
    for group in [batches[start : start + 2] for start in range(0, len(batches), 2)] * 2:
        optimizer.zero_grad()
        for batch in group:
            (task.loss(batch, 0) / len(group)).backward()
        task.on_before_optimizer_step(optimizer)
        optimizer.step()
        task.on_update_end()
    return task.state_dict()


def fitted(kind, strategy, **options):
    job = trainer(strategy=copy.copy(strategy), global_batch_size=8, max_epochs=2, **options)
    with recorded_warnings() as messages:
        job.fit(kind(), rows(ROWS))
    return job.full_state_dict(), messages


class ClampsInTheStep(Task):
    def build(self):
        self.scale = nn.Parameter(torch.tensor([1.0, 0.99]))

    def criterion(self, output, batch):
        with torch.no_grad():
            self.scale.clamp_(0.98, 1.02)
        return super().criterion(output * self.scale, batch)


class ClampedBlock(Block):
    def forward(self, hidden):
        self.down.weight.data.clamp_(-0.2, 0.2)
        self.up.weight.data = self.up.weight.data.clamp(-0.3, 0.3)
        return super().forward(hidden)


class ClampsInALayer(Task):
    def build(self):
        self.net.blocks = nn.ModuleList(ClampedBlock(0.0) for _ in range(2))


class Teacher(Task):
    def build(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_update_end(self):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data = 0.5 * slow.data + 0.5 * fast.data


class LearnsFromItsTeacher(Teacher):
    def criterion(self, output, batch):
        return super().criterion(output + 0.3 * self.teacher(batch[0]), batch)


class TeacherInPlace(Teacher):
    @torch.no_grad()
    def on_update_end(self):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.net.parameters()), 0.5)


class PutsWeightsBack(Task):
    """The old `.data` must keep its values while others stand in."""

    def on_update_end(self):
        kept = [parameter.data for parameter in self.parameters()]
        for parameter in self.parameters():
            parameter.data = torch.zeros_like(parameter)
        for parameter, values in zip(self.parameters(), kept, strict=True):
            parameter.data = values


class Penalty(Task):
    def loss(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        output = self(inputs)
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        return self.criterion(self(batch[0]) + output, batch) + (slope.norm(dim=1) - 1).square().mean()


class MixedTypes(Task):
    def build(self):
        self.gain = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.net.blocks[0].phase = nn.Parameter(torch.ones(3, dtype=torch.complex64))

    def criterion(self, output, batch):
        return super().criterion(output * self.gain.float() * self.net.blocks[0].phase.abs().mean(), batch)


class FlaggedParameters(Task):
    def build(self):
        self.net.blocks[0].up.weight.is_fast = self.net.blocks[1].up.weight.is_fast = True

    def configure_optimizers(self):
        fast, slow = ([p for p in self.parameters() if hasattr(p, "is_fast") == kind] for kind in (True, False))
        return torch.optim.SGD([{"params": fast, "lr": 0.2}, {"params": slow}], 0.05)


class BalancedBlock(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        self.up.balance = output.square().mean()
        self.losses.append({"z": output.abs().mean()})
        return output


class AuxiliaryLosses(Task):
    def build(self):
        self.net.blocks, self.losses = nn.ModuleList(BalancedBlock(0.0) for _ in range(3)), []
        for block in self.net.blocks:
            block.losses = self.losses

    def loss(self, batch, batch_idx):
        self.losses.clear()
        loss = super().loss(batch, batch_idx)
        return loss + 0.1 * sum(block.up.balance for block in self.net.blocks) + sum(each["z"] for each in self.losses)


TENSOR = TensorParallelStrategy(TENSOR_PLAN, size=2)
WRITES = [ClampsInTheStep, ClampsInALayer, LearnsFromItsTeacher, TeacherInPlace, PutsWeightsBack]
SOUND = {
    "fsdp": ("fsdp", 2, [*WRITES, Penalty, MixedTypes, FlaggedParameters, AuxiliaryLosses]),
    "hsdp": ("hsdp", 4, [*WRITES, Penalty]),
    "tensor": (TENSOR, 2, [ClampsInTheStep, ClampsInALayer, PutsWeightsBack, MixedTypes, FlaggedParameters]),
    "fsdp_x_tensor": (TensorParallelStrategy(TENSOR_PLAN, size=2, fsdp=True), 4, [ClampsInALayer, PutsWeightsBack]),
    "pipeline": ("pipeline", 2, [ClampsInALayer, PutsWeightsBack, FlaggedParameters, AuxiliaryLosses]),
    "three_stages": ("pipeline", 3, [AuxiliaryLosses]),
    "fsdp_x_pipeline": (PipelineStrategy(stages=2, fsdp=True), 4, [ClampsInALayer, AuxiliaryLosses]),
}


def check_sound(strategy, kinds):
    for kind in kinds:
        weights, messages = fitted(kind, strategy)
        if weights:
            torch.testing.assert_close(
                dict(weights), dict(plain_loop(kind)), rtol=0, atol=1e-5, msg=lambda text, k=kind: f"{k}: {text}"
            )
            assert messages == []


@pytest.mark.parametrize("layout", [name if name in ("fsdp", "pipeline") else extended(name) for name in SOUND])
def test_they_train_as_in_a_plain_loop(layout):
    strategy, ranks, kinds = SOUND[layout]
    run_ranks(check_sound, ranks, strategy, kinds)


class GradientNoise(Task):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad += 0.1 * torch.randn_like(parameter.grad) + 0.1 * torch.rand(parameter.shape)


class WeightNoise(Task):
    @torch.no_grad()
    def on_update_end(self):
        for parameter in self.parameters():
            parameter += torch.empty_like(parameter).normal_(0, 0.01)
        nn.init.uniform_(self.net.blocks[0].up.bias, -0.1, 0.1)


def with_noise(strategy):
    kinds = [WeightNoise] if strategy == "pipeline" else [WeightNoise, GradientNoise]
    return [fitted(kind, strategy)[0] for kind in kinds]


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("fsdp", 3), extended("ddp_sharded", 2), extended(TENSOR, 2), extended("pipeline", 2)]
)
def test_noise_for_each_parameter_is_that_of_one_process(strategy, ranks):
    found = run_ranks(with_noise, ranks, strategy)[0]
    assert_close(found, with_noise("single")[: len(found)])


class CountsFlops(WeightNoise):
    def on_train_start(self):
        self.counter = FlopCounterMode(display=False).__enter__()

    def on_train_end(self):
        self.counter.__exit__(None, None, None)
        assert self.counter.get_total_flops() > 0


def test_a_dispatch_mode_that_one_hook_enters_lasts_until_another_exits_it():
    weights, _ = run_ranks(fitted, 2, CountsFlops, "fsdp")[0]
    assert_close(weights, fitted(WeightNoise, "single")[0])


class MaxNorm(Task):
    def build(self):
        self.table = nn.Embedding(ROWS, 6, max_norm=0.5)

    def loss(self, batch, batch_idx):
        return self.criterion(self.net(batch[0] + self.table(batch[2])), batch)


class ClampsAfterEachBatch(Task):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net.blocks[0].up.weight.data.clamp_(-0.1, 0.1)


class Resizes(Task):
    def on_update_end(self):
        self.net.head.bias.data = torch.zeros(3)


def named_under_fsdp():
    assert "net.head.bias.data is set to a tensor of torch.float32 (3,)" in error_of(fitted, Resizes, "fsdp")
    return [fitted(kind, "fsdp")[1] for kind in (MaxNorm, ClampsAfterEachBatch)]


def test_writes_that_depend_on_the_batches_of_a_rank_name_the_weight():
    (by_rows, *_), (by_count, *_) = run_ranks(named_under_fsdp, 2)[0]
    assert "on different ranks, and the first rank's are kept: table.weight" in by_rows
    assert "written to more often than others': net.blocks.0.up.weight" in by_count


GLOBAL_LOSSES = []


class LeakingBlock(Block):
    def forward(self, hidden):
        GLOBAL_LOSSES.append(hidden.square().mean())
        return super().forward(hidden)


class KeepsLossesGlobally(Task):
    def build(self):
        self.net.blocks = nn.ModuleList(LeakingBlock(0.0) for _ in range(2))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (TeacherInPlace, "a weight that only another pipeline stage has"),
        extended(Teacher, "this rank has only a part of it, or none"),
        extended(GradientNoise, "on_before_optimizer_step draws random numbers"),
        extended(ClampsAfterEachBatch, "writes to a weight of an earlier pipeline stage"),
        extended(Penalty, "gradient penalty"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused_in_the_first_step(kind, words):
    messages = run_ranks(error_of, 2, fitted, kind, "pipeline")
    assert any(words in message and re.search("fsdp|ddp_sharded", message) for message in messages), messages


@pytest.mark.extended
def test_a_gradient_penalty_through_a_cut_layer_is_refused():
    assert all("gets the second derivative wrong" in each for each in run_ranks(error_of, 2, fitted, Penalty, TENSOR))


def test_a_loss_that_no_later_stage_can_see_gets_a_warning():
    (_, (message,)), _ = run_ranks(fitted, 2, KeepsLossesGlobally, "pipeline")
    assert "net.blocks.0 computes a loss and keeps it outside the layer" in message


class Speech(abreast.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        front = {"conv_dim": [4], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
        config = transformers.Wav2Vec2Config(**sizes, **front, num_hidden_layers=3, layerdrop=0.5, mask_time_prob=0)
        self.net = transformers.Wav2Vec2ForCTC(config)

    def training_step(self, batch, batch_idx):
        return self.net(batch).logits.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def speech(strategy):
    job = trainer(strategy=strategy, global_batch_size=4)
    job.fit(Speech(), DataLoader(torch.randn(12, 40, generator=torch.Generator().manual_seed(0)), 2))
    return job.full_state_dict()


@pytest.mark.extended
def test_transformers_keeps_layerdrop_on_under_fsdp():
    assert_close(run_ranks(speech, 2, "fsdp")[0], speech("single"))


def compiled_by_the_user(strategy):
    graphs = []

    class Compiled(Task):
        def build(self):
            self.net = torch.compile(self.net, backend=lambda graph, _: graphs.append(graph.code) or graph)

    weights, _ = fitted(Compiled, strategy, activation_checkpointing=True)
    assert any("tanh" in code for code in graphs)
    return {name.replace("_orig_mod.", ""): value for name, value in weights.items()}


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), extended("fsdp", 2)])
def test_activation_checkpointing_inside_a_layer_that_the_user_compiled(strategy, ranks):
    assert_close(run_ranks(compiled_by_the_user, ranks, strategy)[0], plain_loop(Task))


class ObservedBlock(Block):
    """Its buffers get their shapes at the first batch, one of them where no `load_state_dict` would resize it."""

    def __init__(self):
        super().__init__(0.0)
        self.quantise = default_per_channel_weight_fake_quant()
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("first_weight", None)

    def forward(self, hidden):
        if self.first_weight is None:
            self.first_weight = self.down.weight.detach().clone()
            self.offset = self.first_weight.mean(1)
        return hidden + self.down(torch.tanh(hidden @ self.quantise(self.up.weight).T)) + self.offset


class Observed(Task):
    def build(self):
        self.net.blocks = nn.ModuleList(ObservedBlock() for _ in range(2))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), extended("fsdp", 2), extended("pipeline", 2)])
def test_buffers_that_get_their_shape_at_the_first_batch_resume(tmp_path, strategy, ranks):
    (broken, _), (whole, _) = run_ranks(interrupted, ranks, tmp_path, strategy, [2, 5], {"kind": Observed})[0]
    assert_close(broken, whole, 0)
    assert whole["net.blocks.1.quantise.scale"].shape == (16,)
    model = Observed()
    trainer().validate(model, rows(4), ckpt_path=tmp_path / "whole")
    assert_close(model.net.blocks[1].offset, whole["net.blocks.1.offset"], 0)
