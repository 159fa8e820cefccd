"""Results on CUDA. One GPU is enough: ranks share it, and still talk through NCCL."""

import copy
from functools import partial

import pytest
import torch
from mixed_precision import BLOCKS, gaps_to_a_plain_loop
from resuming import attempt, interrupted, noisy
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, run, trainer, write
from test_engine.test_fast_paths import Poisoned, PoisonedSGD, poisoned_by_hand
from test_parallel.test_recomputation import SOURCES, gap_with_checkpointing
from test_session.test_own_loop import check_jobs, loss_of, network, session
from test_trainer.test_features import BUILT_IN, RANKS, check_column, read_table
from torch import nn

from abreast.strategies import (
    ContextParallelStrategy,
    ExpertParallelStrategy,
    FSDPStrategy,
    PipelineStrategy,
    TensorParallelStrategy,
)
from abreast.testing import CASES, check_conformance, run_ranks
from abreast.testing.tasks import INTERLEAVED_SPLITS, TENSOR_PLAN

pytestmark = pytest.mark.gpu

on_gpus = partial(run_ranks, on_gpus=True, timeout=240)
LAYOUTS = {
    "single": ("single", 1),
    "ddp": ("ddp", 2),
    "ddp_sharded": ("ddp_sharded", 2),
    "fsdp": ("fsdp", 2),
    "fsdp_offloaded": (FSDPStrategy(cpu_offload=True), 2),
    "tensor": (TensorParallelStrategy(TENSOR_PLAN), 2),
    "pipeline": ("pipeline", 2),
    "hsdp": ("hsdp", 4),
    "context": (ContextParallelStrategy(sequence_axis=0), 2),
    "expert": (ExpertParallelStrategy("net.blocks"), 2),
    "interleaved": (PipelineStrategy(INTERLEAVED_SPLITS, schedule="interleaved"), 2),
    "zero_bubble": (PipelineStrategy(schedule="zero_bubble"), 2),
}


def keep_the_gpu_busy():
    """For about 50 ms, so that the host runs ahead."""
    torch.cuda._sleep(10**8)


@pytest.mark.extended
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_a_plain_loop_on_the_cpu(layout):
    strategy, ranks = LAYOUTS[layout]
    check_conformance(strategy, CASES, ranks, accelerator="cuda", through=("trainer", "session"))


@pytest.mark.extended
@pytest.mark.parametrize("layout", ["single", "ddp", "fsdp"])
def test_a_session_with_several_models_and_optimizers(layout):
    check_jobs(*LAYOUTS[layout], accelerator="cuda")


def loop_with_waiting_forbidden(strategy):
    with session(accelerator="cuda", strategy=strategy, enable_progress_bar=True, logger=True) as run:
        model = run.setup_model(network())
        optimizer = run.setup_optimizer(torch.optim.AdamW(model.parameters()))
        for batch in run.setup_loader(rows(72)).until(step=5):
            result = run.forward_backward(batch, loss_of(model))
            run.log("norm", run.optimizer_step(optimizer, max_norm=0.5))
            run.log("loss", result.loss)
            torch.cuda.set_sync_debug_mode("error" if run.step < 5 else "default")
    return sorted(run.metrics)


@pytest.mark.parametrize("layout", ["single", "fsdp"])
def test_a_sessions_step_never_waits_for_the_device(layout):
    strategy, ranks = LAYOUTS[layout]
    assert on_gpus(loop_with_waiting_forbidden, ranks, strategy) == [["loss", "norm"]] * ranks


@pytest.mark.extended
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_table_of_features_is_true(name):
    on_gpus(check_column, RANKS.get(name, 2), name, read_table()[name], "cuda")


@pytest.mark.parametrize("layout", ["single", "ddp_sharded", "fsdp", "fsdp_offloaded"])
def test_resumes_are_bit_for_bit(tmp_path, layout):
    strategy, ranks = LAYOUTS[layout]
    for broken, whole in on_gpus(interrupted, ranks, tmp_path, strategy, [2, 4], {"accelerator": "cuda"}):
        assert_close(broken, whole, 0)


@pytest.mark.extended
@pytest.mark.parametrize("kind", [Poisoned, PoisonedSGD])
def test_a_run_moves_between_the_gpu_and_the_cpu(tmp_path, kind):
    resume = partial(attempt, kind=kind, data=partial(noisy, pin_memory=True), devices=1)
    with recorded_warnings():
        for accelerator, stop in ("cuda", 2), ("cpu", 5), ("cuda", 9):
            resume(tmp_path / "moved", stop=stop, accelerator=accelerator)
        assert_close(resume(tmp_path / "moved")[:2], resume(tmp_path / "whole")[:2])


def test_the_devices_random_state_is_left_as_it_was():
    before = torch.cuda.get_rng_state()
    trainer(accelerator="cuda", devices=1).fit(Linear(), rows(8))
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize(("accelerator", "backend"), [("cuda", "nccl"), ("cpu", "gloo")])
def test_the_back_end_follows_the_device(tmp_path, accelerator, backend):
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("the launcher gives each rank a GPU of its own")
    script = f"""
        import torch.distributed as dist
        from support import Linear, rows, trainer
        trainer(accelerator="{accelerator}", devices=2).fit(Linear(), rows(16))
        assert dist.get_backend() == "{backend}"
    """
    code, output = run(write(tmp_path / "train.py", script), cwd=tmp_path, gpus=True)
    assert code == 0, output


def fit_with_waiting_forbidden(strategy, kind, precision):
    class Watched(kind):
        def on_train_start(self):
            # Low enough that no step overflows, and so all can be compared.
            self.current_session.engine.precision.loss_scale.value = 1024.0 if precision == "16-mixed" else 1.0

        def on_update_end(self):
            # From after the first step, which makes the optimizer's state, up to the report on the last.
            torch.cuda.set_sync_debug_mode("error" if self.global_step < 5 else "default")

    options = {"global_batch_size": 8, "gradient_clip_val": 0.5, "enable_progress_bar": True, "logger": True}
    job = trainer(accelerator="cuda", strategy=strategy, precision=precision, **options)
    with recorded_warnings() as messages:
        job.fit(Watched(), rows(40))
    return job.full_state_dict(), messages


@pytest.mark.parametrize(
    ("strategy", "ranks", "kind", "precision"),
    [
        *(("single", 1, kind, name) for kind in (Poisoned, PoisonedSGD) for name in ("32-true", "bf16-mixed")),
        *((name, 2, kind, "32-true") for name in ("ddp", "dp", "ddp_sharded") for kind in (Poisoned, PoisonedSGD)),
        ("fsdp", 2, Poisoned, "bf16-mixed"),
        *((name, 2, Poisoned, precision) for name in ("ddp", "fsdp") for precision in ("16-mixed", "bf16-true")),
        *(("pipeline", 2, Poisoned, precision) for precision in ("32-true", "16-mixed")),
        ("hsdp", 4, Poisoned, "32-true"),
        (TensorParallelStrategy({"net.0": "colwise", "net.2": "rowwise"}), 2, Poisoned, "32-true"),
    ],
)
def test_the_step_never_waits_for_the_device_and_drops_a_bad_update_there(strategy, ranks, kind, precision):
    weights, messages = on_gpus(fit_with_waiting_forbidden, ranks, strategy, kind, precision)[0]
    assert sum("Dropped the update at step 1" in message for message in messages) == 1
    weights = {name: value.float() for name, value in weights.items()}
    assert_close(weights, poisoned_by_hand(8, kind), 1e-5 if precision == "32-true" else 0.02)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_that_are_uploaded_ahead_of_a_busy_gpu_arrive_whole(pin_memory):
    class Slow(Linear):
        def training_step(self, batch, batch_idx):
            keep_the_gpu_busy()
            self.seen.append(torch.stack(batch.aminmax()))
            return self.net(batch[:6]).mean()

    batches = [torch.full((2**22,), number / 8) for number in range(12)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=pin_memory)
    trainer(accelerator="cuda", devices=1).fit(model := Slow(), loader)
    assert torch.stack(model.seen).tolist() == [[number / 8] * 2 for number in range(12)]


def test_running_out_of_memory_names_the_way_out():
    class Greedy(Linear):
        def loss(self, batch):
            return torch.empty(2**42, device=self.device)

    message = error_of(trainer(accelerator="cuda", devices=1).fit, Greedy(), rows(4))
    assert "ran out of memory on cuda:0" in message
    assert "activation_checkpointing=True" in message


def fit_again_after_an_error(strategy):
    class Failing(Linear):
        def loss(self, batch):
            if (self.global_rank, self.global_step) == (1, 2):
                raise KeyError("the cause")
            return super().loss(batch)

    with pytest.raises(Exception, match="the cause"):
        trainer(accelerator="cuda", strategy=strategy).fit(Failing(), rows(40))
    (job := trainer(accelerator="cuda", strategy=strategy)).fit(Linear(), rows(40))
    return job.full_state_dict()


def test_a_script_that_catches_one_ranks_error_can_go_on():
    assert_close(on_gpus(fit_again_after_an_error, 2, "ddp", timeout=60)[0], plain_fit(Linear(), rows(40, 8)))


def test_a_model_split_between_the_gpu_and_the_cpu_trains_where_it_is():
    class Split(Linear):
        def build(self):
            return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 2))

        def loss(self, batch):
            first, second = self.net
            assert batch[0].device == first.weight.device
            return torch.nn.functional.mse_loss(second(first(batch[0]).cpu()), batch[1].cpu())

    model = Split()
    model.net[0].cuda()
    job = trainer(accelerator="cuda")
    job.fit(model, rows(40))
    assert job.is_model_parallel
    assert [layer.weight.device.type for layer in model.net] == ["cuda", "cpu"]
    assert_close(job.full_state_dict(), plain_fit(Split(), rows(40)))


def with_overflows(root, on_device):
    """The first updates overflow, the second is non-finite, and the run is resumed in the middle."""

    class Steep(Poisoned):
        def loss(self, batch):
            return super().loss(batch) * 8

        def on_train_start(self):
            self.current_session.engine.judges_before_stepping = not on_device

        def on_train_end(self):
            assert self.current_session.engine.judges_on_device == on_device
            self.numbers = self.current_session.engine.state.numbers()

    with recorded_warnings() as messages:
        for steps in 3, 10:
            job = trainer(accelerator="cuda", devices=1, precision="16-mixed", max_steps=steps, default_root_dir=root)
            job.fit(model := Steep(), rows(40), ckpt_path="last")
    return job.full_state_dict(), model.numbers, [m for m in messages if "Dropped" in m]


def test_a_loss_scale_on_the_device_does_what_the_hosts_does(tmp_path):
    (weights, *rest), (expected, *expected_rest) = (
        on_gpus(with_overflows, 1, tmp_path / str(on_device), on_device)[0] for on_device in (True, False)
    )
    assert rest == expected_rest
    assert rest[0]["loss_scale"] < 2**15
    assert len(rest[1]) == 1
    assert_close(weights, expected, 1e-6)


@pytest.mark.parametrize("source", SOURCES)
def test_a_block_that_is_called_with_keywords_is_recomputed_with_the_same_noise(source):
    assert gap_with_checkpointing(source, "cuda") < 1e-6


def test_mixed_precision_under_fsdp_gives_what_autocast_gives():
    assert max(on_gpus(gaps_to_a_plain_loop, 2, "cuda", BLOCKS)[0].values()) < 1e-6


class MomentumEncoder(Linear):
    """Writes the teacher's shards in the middle of a step, and then gathers them."""

    def __init__(self, way):
        super().__init__()
        self.teacher, self.way = copy.deepcopy(self.net).requires_grad_(False), way

    def build(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)))

    def loss(self, batch):
        if self.device.type == "cuda":
            keep_the_gpu_busy()
        output, target = self.net(batch[0]), batch[0]
        with torch.no_grad():
            # Block by block, except where all are written at once.
            pairs = [(self.teacher, self.net)] if self.way == "foreach" else zip(self.teacher, self.net, strict=True)
            for teacher, student in pairs:
                for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                    WRITES[self.way](slow, fast)
                target = teacher(target)
        return (output + target).square().mean()


WRITES = {
    "in place": lambda slow, fast: slow.lerp_(fast, 0.5),
    "foreach": lambda slow, fast: torch._foreach_lerp_([slow], [fast], 0.5),
    "through data": lambda slow, fast: slow.data.lerp_(fast.data, 0.5),
    "assigned": lambda slow, fast: setattr(slow, "data", (slow.data + fast.data) / 2),
    "locally": lambda *both: torch.Tensor.lerp_(*(getattr(p, "to_local", p.detach)() for p in both), 0.5),
}


def fit_momentum_encoders():
    weights = {}
    for way in WRITES:
        (job := trainer(accelerator="cuda", strategy="fsdp")).fit(MomentumEncoder(way), rows(32))
        weights[way] = job.full_state_dict()
    return weights


def test_a_gather_waits_for_what_the_step_has_written_to_the_shards():
    for way, weights in on_gpus(fit_momentum_encoders, 2)[0].items():
        assert_close(weights, plain_fit(MomentumEncoder(way), rows(32, 8)))


@pytest.mark.parametrize(
    ("compiled", "options"),
    [({"mode": "reduce-overhead"}, {}), ({"mode": "max-autotune"}, {}), (None, {"compile": "cudagraphs"})],
)
def test_cuda_graphs_are_refused_before_training(compiled, options):
    model = Linear()
    job = trainer(accelerator="cuda", devices=1, **options)
    message = error_of(job.fit, model if compiled is None else torch.compile(model, **compiled), rows(8))
    assert "max-autotune-no-cudagraphs" in message
    assert not model.seen
