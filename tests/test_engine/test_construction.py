"""Models that are built in `configure_model`."""

import pytest
import torch
import torch.distributed as dist
import transformers
from support import Linear, assert_close, error_of, extended, rows, trainer
from torch import nn
from torch.distributed.fsdp import fully_shard

from abreast.strategies import AutoStrategy, PipelineStrategy, TensorParallelStrategy, is_sharded
from abreast.testing import run_ranks

WIDTH, DEPTH = 1024, 30


class Late(Linear):
    def build(self):
        return None

    def configure_model(self):
        if self.net is None:
            self.net = self.make()

    def make(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


class Large(Late):
    """126 MB, initialised in the ways that real models are."""

    def make(self):
        self.peak = 0
        net = nn.Sequential(nn.Linear(6, WIDTH))
        for _ in range(DEPTH):
            net.append(nn.Linear(WIDTH, WIDTH))
            self.note(net)
        net.append(nn.Linear(WIDTH, 2))
        for layer in net:
            layer.weight.data.normal_(std=0.03)
            self.note(net)
        with torch.no_grad():
            net[2].weight[3] = net[20].weight.mean(0)
        net[3].load_state_dict(net[15].state_dict())
        net[5].weight = net[4].weight
        self.first = net[1].weight.tolist()[0][0]
        self.note(net)
        return net

    def note(self, net):
        with torch._C.DisableTorchFunction():
            self.peak = max(self.peak, sum(p.untyped_storage().nbytes() for p in net.parameters()))


def initial(kind, strategy):
    model, run = kind(), trainer(strategy=strategy)
    run.validate(model, rows(4))
    return run.full_state_dict(), getattr(model, "peak", None), run.strategy.name


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("fsdp", 3),
        extended("pipeline", 2),
        extended(PipelineStrategy(stages=2, fsdp=True), 4),
        extended(TensorParallelStrategy({"net.7": "colwise", "net.8": "rowwise"}), 2),
        extended(AutoStrategy(memory_gb=0.2), 3),
    ],
)
def test_a_large_model_is_never_whole_and_has_the_weights_of_one_process(strategy, ranks):
    expected, whole, _ = initial(Large, "single")
    results = run_ranks(initial, ranks, Large, strategy)
    assert_close(results[0][0], expected, 0)
    for _, peak, name in results:
        assert peak < whole / ranks + 35e6 < 0.8 * whole
        assert name in ("fsdp", "pipeline", "tensor_parallel")


class OnMeta(Late):
    def make(self):
        with torch.device("meta"):
            return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


class ShardedByHand(Late):
    def configure_model(self):
        super().configure_model()
        if self.trainer.world_size > 1 and not is_sharded(self.net[0]):
            fully_shard(self.net[0])


@pytest.mark.parametrize(("kind", "strategy"), [(OnMeta, "fsdp"), (ShardedByHand, "ddp"), (ShardedByHand, "auto")])
def test_other_ways_to_build(kind, strategy):
    expected, *_ = initial(kind, "single")
    assert expected["net.0.weight"].std() > 0.1
    assert_close(run_ranks(initial, 2, kind, strategy)[0][0], expected, 0)


def test_a_layer_on_the_meta_device_has_the_last_word_on_its_inner_layers():
    class Attending(OnMeta):
        def make(self):
            self.attention = nn.MultiheadAttention(8, 2, device="meta")
            return super().make()

    assert not initial(Attending, "single")[0]["attention.out_proj.bias"].any()


class Llama(Late):
    def make(self):
        config = transformers.LlamaConfig(
            vocab_size=4000, hidden_size=512, intermediate_size=1536, num_hidden_layers=4, tie_word_embeddings=True
        )
        return transformers.LlamaForCausalLM(config)

    def loss(self, batch):
        return self.net(batch[2][None], labels=batch[2][None]).loss


def test_a_transformers_model_has_the_weights_of_one_process():
    assert_close(run_ranks(initial, 2, Llama, "fsdp")[0][0], initial(Llama, "single")[0], 0)


class Forgetful(Late):
    def configure_model(self):
        self.net = self.make()


class Reinitialising(Late):
    def configure_model(self):
        super().configure_model()
        self.net[2].reset_parameters()
        self.net[0].weight.data[0] = 0.5


def called_again(kind, strategy):
    model, run = kind(), trainer(strategy=strategy)
    run.fit(model, rows(16))
    trained = run.full_state_dict()
    return error_of(run.test, model, rows(4)), trained, run.full_state_dict()


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp", 2)])
def test_a_hook_that_would_replace_trained_layers_is_reported_and_they_are_kept(strategy, ranks):
    message, trained, afterwards = run_ranks(called_again, ranks, Forgetful, strategy)[0]
    assert "not idempotent" in message
    assert "net.0.weight" in message
    assert_close(afterwards, trained, 0)


def test_a_hook_that_overwrites_trained_weights_is_reported():
    assert (
        "overwrote trained weights (net.0.weight, net.2.weight, net.2.bias)"
        in called_again(Reinitialising, "single")[0]
    )


def peeking():
    class Peeking(Large):
        def make(self):
            net = super().make()
            if dist.get_rank() == 1:
                print(net[9].weight.sum())
            return net

    return error_of(initial, Peeking, "fsdp")


def test_ranks_that_build_differently_get_an_error_and_not_a_hang():
    assert all("touch different weights" in message for message in run_ranks(peeking, 2))
