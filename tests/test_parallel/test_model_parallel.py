"""Tensor parallelism, pipelines, transformers models, and models that their user has placed."""

import copy
import itertools

import pytest
import torch
import transformers
from accelerate import dispatch_model
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, assert_close, error_of, extended, plain_fit, rows, trainer
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from abreast.parallel.mesh import ParallelDims
from abreast.parallel.pipeline.partition import balance, divide
from abreast.strategies import PipelineStrategy, TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.data import Sentences, pad
from abreast.testing.tasks import Network

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(st.integers(0, 30), min_size=4, max_size=9), st.integers(1, 4))
def test_balancing_finds_the_best_split(sizes, stages):
    def fullest(splits):
        return max(sum(sizes[a:b]) for a, b in itertools.pairwise([0, *splits, len(sizes)]))

    splits = balance(sizes, stages)
    assert len(set(splits)) == stages - 1
    assert fullest(splits) == min(map(fullest, itertools.combinations(range(1, len(sizes)), stages - 1)))


@quick
@given(st.builds(ParallelDims, *[st.integers(1, 3)] * 5))
def test_each_data_rank_has_one_reporter_and_its_peers_share_a_group(shape):
    topologies = [shape.topology(rank) for rank in range(shape.topology(0).world_size)]
    assert sorted(t.data_rank for t in topologies if t.reports) == list(range(shape.data))
    for group in shape.partition("replicate", "shard"):
        assert [topologies[rank].data_rank for rank in group] == list(range(shape.data))
    for group in shape.partition("pipeline", "tensor", "context"):
        assert len({topologies[rank].data_rank for rank in group}) == 1


class Language(abreast.Module):
    def __init__(self, family):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
        tokens = {"bos_token_id": 12, "eos_token_id": 3, "pad_token_id": 0}
        more = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 4}
        if family == "gpt2":
            more = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        config = transformers.AutoConfig.for_model(family, **sizes, **tokens, **more, initializer_range=0.3)
        config.tie_word_embeddings = family != "llama"
        self.net = transformers.AutoModelForCausalLM.from_config(config)

    def batch_weight(self, batch):
        return (batch[1] != -100).sum()

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]).logits.flatten(0, 1), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        prompt = batch[0][:1, :1]
        length = 2 + 3 * batch_idx
        return self.net.generate(
            prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=length, max_new_tokens=length
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def sentences(batch_size):
    return DataLoader(Sentences(22), batch_size, collate_fn=pad)


def language_run(family, strategy, options):
    model = Language(family)
    twin, run = copy.deepcopy(model), trainer(strategy=strategy, global_batch_size=8, **options)
    run.fit(model, sentences(2))
    expected, weights = plain_fit(twin, sentences(8)), run.full_state_dict()
    if run.is_global_zero:
        assert_close(weights, expected)
    twin.eval()
    assert_close(run.validate(model, sentences(4))[0]["loss"], twin.loss(next(iter(sentences(22)))).item())
    if run.strategy.name != "pipeline":
        assert_close(run.predict(model, sentences(8)), [twin.predict_step(b, i) for i, b in enumerate(sentences(8))], 0)
    return sum(type(parameter).__name__ == "DTensor" or parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "strategy", "ranks", "options"),
    [
        ("gpt2", "fsdp", 2, {"activation_checkpointing": True}),
        ("llama", "tensor_parallel", 2, {}),
        extended("qwen3", TensorParallelStrategy(size=2, fsdp=True), 4, {}),
        ("gpt2", "pipeline", 2, {}),
        ("llama", "pipeline", 3, {"activation_checkpointing": True}),
    ],
)
def test_transformers_models_train_and_generate(family, strategy, ranks, options):
    assert all(run_ranks(language_run, ranks, family, strategy, options))


class Residual(Linear):
    """The residual connection lies outside the layers, and the head is defined before them."""

    norm = nn.BatchNorm1d

    def build(self):
        head = nn.Linear(6, 2)
        layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), self.norm(6), nn.Tanh()) for _ in range(4))
        return nn.ModuleDict({"head": head, "layers": layers})

    def loss(self, batch):
        hidden = batch[0]
        for layer in self.net.layers:
            hidden = hidden + self.through(layer, hidden)
        return nn.functional.mse_loss(self.net.head(hidden), batch[1])

    def through(self, layer, hidden):
        return layer(hidden)


class OwnCheckpoints(Residual):
    # The user's own second pass would move running statistics, in an order that depends on the schedule.
    norm = nn.LayerNorm

    def through(self, layer, hidden):
        return torch.utils.checkpoint.checkpoint(layer, hidden, use_reentrant=False)


class Chain(Linear):
    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 5), nn.Linear(5, 2))


def piped(kind, strategy):
    model, run = kind(), trainer(strategy=strategy, global_batch_size=20, max_epochs=2)
    run.fit(model, rows(27), rows(9))
    return run.full_state_dict(), run.callback_metrics, [name for name, p in model.named_parameters() if not p.is_meta]


@pytest.mark.parametrize(
    ("kind", "strategy", "middle"),
    [
        (Residual, PipelineStrategy(["net.layers.1", "net.layers.3"]), 10),
        (OwnCheckpoints, PipelineStrategy(["net.layers.2", "net.layers.3"], schedule="gpipe"), 6),
        (Chain, PipelineStrategy(["net.1", "net.3"]), 0),
        (Chain, "pipeline", 2),
    ],
)
def test_three_stages_give_one_processs_weights_and_buffers(kind, strategy, middle):
    weights, metrics, _ = piped(kind, "single")
    results = run_ranks(piped, 3, kind, strategy)
    assert_close(results[0][:2], (weights, metrics))
    assert len(results[1][2]) == middle


def in_flight(schedule):
    class Counting(Chain):
        live = peak = 0

        def loss(self, batch):
            self.live += 1
            self.peak = max(self.peak, self.live)
            return super().loss(batch)

    model = Counting()
    model.net[0].weight.register_hook(lambda _: setattr(model, "live", model.live - 1))
    trainer(strategy=PipelineStrategy(["net.3"], schedule=schedule), global_batch_size=32).fit(model, rows(32))
    return model.peak


@pytest.mark.parametrize(("schedule", "peak"), [("1f1b", 2), ("gpipe", 8)])
def test_the_schedule_bounds_the_micro_batches_in_flight(schedule, peak):
    assert run_ranks(in_flight, 2, schedule)[0] == peak


class Skipping(Residual):
    def loss(self, batch):
        early = self.net.layers[0](batch[0])
        hidden = early.clone()
        for layer in self.net.layers[1:]:
            hidden = layer(hidden)
        return nn.functional.mse_loss(self.net.head(hidden + early), batch[1])


class Blocks(Linear):
    def build(self):
        return Network(nn.Linear(6, 8), 2)


class Reentrant(Blocks):
    def loss(self, batch):
        hidden = self.net.entry(batch[0])
        for block in self.net.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return nn.functional.mse_loss(self.net.head(hidden), batch[1])


def reentrant_in_a_pipeline():
    return error_of(trainer(strategy="pipeline").fit, Reentrant(), rows(8))


def test_a_reentrant_checkpoint_at_a_split_gets_the_way_out():
    assert "Pass use_reentrant=False" in run_ranks(reentrant_in_a_pipeline, 2)[1]


def refusals():
    def fit(model, strategy):
        return error_of(trainer(strategy=strategy).fit, model, rows(8))

    assert "net.layers.0 is used on a later pipeline stage" in fit(Skipping(), "pipeline")
    assert "Did you mean 'net.blocks.1'?" in fit(Blocks(), PipelineStrategy(["net.block.1"]))
    assert "leave a stage empty" in fit(Blocks(), PipelineStrategy(["net.blocks.0"]))
    assert "has none" in fit(Linear(), "pipeline")
    assert "needs a plan" in fit(Blocks(), "tensor_parallel")
    assert "matches no layer" in fit(Blocks(), TensorParallelStrategy({"blocks.*.up": "colwise"}))
    assert "Did you mean 'colwise'?" in fit(Blocks(), TensorParallelStrategy({"net.head": "columnwise"}))
    assert "only Linear and Embedding" in fit(Blocks(), TensorParallelStrategy({"net.blocks.*": "colwise"}))
    assert "5 wide" in fit(Chain(), TensorParallelStrategy({"net.3": "colwise", "net.4": "rowwise"}))
    for reparametrize in nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm:
        reparametrize((model := Blocks()).net.head)
        assert "net.head is computed" in fit(model, TensorParallelStrategy({"net.head": "colwise_gather_output"}))
    assert "takes plan, not tensor_plan" in error_of(TensorParallelStrategy, tensor_plan={})
    assert "takes stages, not pipeline_stages" in error_of(PipelineStrategy, pipeline_stages=2)


def test_refusals():
    run_ranks(refusals, 2)


def test_stages_are_balanced_by_size():
    model = nn.Sequential(nn.Linear(30, 30), *(nn.Linear(10, 30) for _ in range(3)))
    assert list(divide(model, 2, None).values()) == [0, 1, 1, 1]


class Parallelized(Blocks):
    def __init__(self):
        super().__init__()
        self.net.model_parallel = True


class Offloaded(Blocks):
    """Really dispatched by accelerate: the frozen first layer lives on disk."""

    def __init__(self):
        super().__init__()
        self.net.entry.requires_grad_(False)
        dispatch_model(self.net, {"entry": "disk", "blocks": "cpu", "head": "cpu"}, offload_dir="offload")


@pytest.mark.parametrize("kind", [Parallelized, Offloaded])
def test_a_placed_model_is_left_where_it_is_and_trains(kind):
    model, twin, run = kind(), Blocks(), trainer()
    twin.net.entry.requires_grad_(kind is Parallelized)
    devices = [parameter.device for parameter in model.parameters()]
    run.fit(model, rows(16))
    assert run.is_model_parallel
    assert [parameter.device for parameter in model.parameters()] == devices
    assert_close(run.full_state_dict(), plain_fit(twin, rows(16)))
    assert "devices=1" in error_of(trainer(devices=2).fit, model, rows(16))
    run.fit(Blocks(), rows(4))
    assert not run.is_model_parallel


def test_on_a_machine_with_gpus_a_placed_model_gets_one_rank(monkeypatch):
    models = Blocks(), Parallelized()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    run = abreast.Trainer()
    assert [run.strategy.locate(run.run_config.settings, model).world_size for model in models] == [4, 1]
