"""DeepSpeed's ZeRO."""

import copy
import json
import pickle
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import optimizer_matrix
import pytest
import torch
import torch.distributed as dist
from lightning_scripts import warmed_up
from loader_matrix import check_loaders
from resuming import Rich, attempt, interrupted
from safetensors.torch import load_file
from support import Linear, assert_close, error_of, plain_fit, rows, run, trainer, write
from test_callbacks.test_callbacks import check_watched
from test_engine.test_construction import Large, Late, Llama, OnMeta, initial
from test_engine.test_running_statistics import check_statistics
from test_lightning.test_lightning import weights_under
from test_parallel import test_sharded_models as models
from test_parallel.test_all_gather import check_undeclared_gathers
from test_parallel.test_model_parallel import language_run
from test_parallel.test_optimizers import OTHER_THAN_YES, unusual
from test_parallel.test_sharding import Blocks, Clipping, Penalised, Shuffled, misused, sampled, whole
from test_parallel.test_static_schedule import host_messages, take_detours
from test_session.test_across_batch import check_models
from test_session.test_own_loop import check_jobs, noisy_job
from test_trainer.test_features import check_column, read_table
from torch import nn

import abreast
import abreast.lightning as L
from abreast._compat import deepspeed as compat
from abreast.backends.deepspeed.runtime import connected
from abreast.cli import main
from abreast.config import Topology
from abreast.distributed import groups
from abreast.distributed.torch_communicator import DistributedCommunicator
from abreast.parallel.zero3 import piece_within
from abreast.strategies import DeepSpeedStrategy, is_sharded
from abreast.testing import CASES, check_conformance, preload, run_ranks
from abreast.testing.tasks import Branching
from abreast.utils.patching import Patches

preload("deepspeed")

STAGES = [f"deepspeed_stage_{stage}" for stage in (1, 2, 3)]
# Buckets that fill during backward, and no weight that stays gathered.
TIGHT = {"reduce_bucket_size": 100, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 150}


def tight(stage, **more):
    return DeepSpeedStrategy(stage=stage, config={"zero_optimization": TIGHT | more})


@pytest.mark.parametrize("strategy", STAGES)
def test_matches_a_plain_loop(strategy):
    check_conformance(strategy, CASES, 2, through=("trainer", "session"))


@pytest.mark.parametrize("strategy", STAGES)
def test_a_session_with_several_models_and_optimizers(strategy):
    check_jobs(strategy, 2)


def test_a_session_resumes_from_and_onto_other_strategies(tmp_path):
    for strategy, stop in ("deepspeed_stage_3", 2), ("fsdp", 4), ("deepspeed_stage_2", 7):
        run_ranks(noisy_job, 2, tmp_path / "moved", stop, strategy)
    assert_close(noisy_job(tmp_path / "moved", None)[0], noisy_job(tmp_path / "unbroken", None)[0])


@pytest.mark.parametrize("strategy", STAGES)
def test_offloading(strategy):
    check_conformance(
        f"{strategy}_offload", ["token_weights_with_accumulation_and_clipping", "branches", "nan_on_one_rank"], 2
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_three_ranks_and_small_buckets(stage):
    check_conformance(tight(stage, overlap_comm=True), ["tied_and_frozen_weights", "branches", "skipped_batches"], 3)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2_offload", "deepspeed_stage_3"])
def test_one_process(strategy):
    check_conformance(strategy, "branches", 1)


@pytest.mark.parametrize("name", STAGES)
def test_the_table_is_true(name):
    run_ranks(check_column, 2, name, read_table()["deepspeed_stage_*"], timeout=240)


@pytest.mark.parametrize(("kind", "way_out"), [(Clipping, "gradient_clip_val"), (Penalised, "weight_decay")])
def test_code_that_needs_whole_gradients_or_weights_gets_the_way_out(kind, way_out):
    assert all(way_out in message for message in run_ranks(misused, 2, kind, "deepspeed_stage_3"))


def in_lightnings_terms():
    return weights_under(warmed_up, L.strategies.DeepSpeedStrategy(stage=3), global_batch_size=8)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_undeclared_all_gather_works_wherever_it_is_called(stage):
    strategy = DeepSpeedStrategy(stage=stage, config={"zero_optimization": TIGHT})
    check_undeclared_gathers(strategy, ["late", "idle rank", "some ranks", "unused result", "validation", "hook"])


def test_lightnings_strategy_class():
    assert_close(run_ranks(in_lightnings_terms, 2)[0], weights_under(warmed_up, "auto", accumulate_grad_batches=2))


def fitted(kind, strategy, **options):
    torch.manual_seed(0)
    job = trainer(strategy=strategy, **{"global_batch_size": 12, "max_epochs": 2, **options})
    job.fit(kind(), rows(45))
    return job.full_state_dict()


class AdamBranching(Branching):
    def configure_optimizers(self):
        matrices, rest = ([p for p in self.named_parameters() if ("weight" in p[0]) == kind] for kind in (True, False))
        return [torch.optim.AdamW(matrices, 0.01), torch.optim.Adagrad(rest, 0.01, initial_accumulator_value=0.1)]


@pytest.mark.parametrize("kind", [AdamBranching, Shuffled])
@pytest.mark.parametrize("stage", [2, 3])
def test_each_parameter_keeps_its_own_step_count_and_ranks_may_run_layers_in_any_order(stage, kind):
    assert_close(run_ranks(fitted, 2, kind, tight(stage))[0], fitted(kind, "single"))


def test_stage_3_serves_methods_and_hooks_that_one_rank_runs():
    expected = sampled("single", after=False)
    assert run_ranks(sampled, 2, tight(3), False) == [pytest.approx(expected, abs=1e-5)] * 2


def test_a_transformers_model_trains_and_generates_at_stage_3():
    run_ranks(language_run, 2, "gpt2", tight(3), {"activation_checkpointing": True})


@pytest.mark.parametrize("kind", [Large, Llama, OnMeta])
def test_a_model_built_under_zero_init_has_the_weights_of_one_process(kind):
    expected, size, _ = initial(kind, "single")
    results = run_ranks(initial, 2, kind, "deepspeed_stage_3")
    assert_close(results[0][0], expected, 0)
    assert kind is not Large or all(peak < 40e6 < size / 3 for _, peak, _ in results)


def torchs_state():
    owners = [torch, torch.Tensor, nn.functional, nn.Module, nn.Linear, nn.Sequential, abreast.Module, Late]
    return [{name: id(value) for name, value in vars(owner).items() if callable(value)} for owner in owners]


def one_process_for_all():
    class Counting(Late):
        def configure_model(self):
            from deepspeed.runtime.zero import partition_parameters

            self.contexts = [*getattr(self, "contexts", []), partition_parameters.zero_init_context]
            super().configure_model()

    import deepspeed  # noqa: F401 (what its import loads is no patch)

    model = Counting()
    trainer(strategy="ddp").validate(twin := Late(), rows(4))
    before = torchs_state()
    strategy = tight(3, memory_efficient_linear=True)
    partitions = None
    for job in [trainer(strategy=strategy, global_batch_size=8)] * 2 + [
        trainer(strategy=strategy, global_batch_size=8)
    ]:
        job.fit(model, rows(20))
        job.test(model, rows(4))
        assert_close(whole(job), plain_fit(twin, rows(20, batch_size=8)))
        assert is_sharded(model.net)
        assert (partitions := partitions or [p.ds_id for p in model.parameters()]) == [
            p.ds_id for p in model.parameters()
        ]
    assert model.contexts == [1] * 6
    for owner, now in zip(before, torchs_state(), strict=True):
        assert {name: value for name, value in now.items() if owner.get(name) != value} == {}

    job = trainer(strategy="ddp", precision="64-true", global_batch_size=8)
    job.fit(Blocks(), rows(20))
    doubles = [[inputs.double(), targets.double()] for inputs, targets, _ in rows(20, batch_size=8)]
    assert_close(whole(job), plain_fit(Blocks().double(), doubles), 1e-12)
    for name in "fsdp", "deepspeed_stage_3", "deepspeed_stage_2", "ddp":
        job = trainer(strategy=name, global_batch_size=8)
        job.fit(model, rows(20))
        assert_close(whole(job), plain_fit(twin, rows(20, batch_size=8)))
    assert [vars(parameter) for parameter in model.parameters()] == [{}] * 4
    assert [set(vars(layer)) for layer in model.net.modules()] == [set(vars(layer)) for layer in twin.net.modules()]
    assert_close(pickle.loads(pickle.dumps(model.net)).state_dict(), twin.net.state_dict())


def test_stage_3_partitions_once_and_leaves_torch_as_it_was_for_float64_and_fsdp():
    run_ranks(one_process_for_all, 2)


def half_precision(stage, key, precision):
    class Slow(Blocks):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    from deepspeed import get_accelerator

    # DeepSpeed asks for a CPU with float16 instructions, which torch can do without.
    get_accelerator().is_fp16_supported = lambda: True
    config = {key: {"enabled": True, "initial_scale_power": 8} if key == "fp16" else {"enabled": True}}
    model = Slow().to({"bf16": torch.bfloat16, "fp16": torch.float16}[key])
    twin = copy.deepcopy(model).float()
    start = copy.deepcopy(twin.state_dict())
    job = trainer(strategy=DeepSpeedStrategy(stage=stage, config=config), precision=precision, global_batch_size=8)
    for _ in range(2):
        job.fit(model, rows(16))
        job.validate(model, rows(4))
        expected = plain_fit(twin, rows(16, batch_size=8))
    # Steps far below the half type's resolution, which only the float32 weights can hold.
    moved = max((expected[name] - start[name]).abs().max() for name in start)
    assert_close(whole(job), expected, 0.05 * moved)


@pytest.mark.parametrize(
    ("stage", "key", "precision"), [(1, "bf16", "bf16-true"), (3, "bf16", "bf16-mixed"), (2, "fp16", "16-mixed")]
)
def test_half_precision_keeps_and_gives_float32_weights(stage, key, precision):
    run_ranks(half_precision, 2, stage, key, precision)


FOR_TRANSFORMERS = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 3},
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "wall_clock_breakdown": False,
}


class Adam(Blocks):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Warmed(Adam):
    def configure_optimizers(self):
        from deepspeed.runtime.lr_schedules import WarmupLR

        optimizer = super().configure_optimizers()
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": WarmupLR(optimizer, 0, 0.01, 3), "interval": "step"},
        }


class Bare(Blocks):
    configure_optimizers = abreast.Module.configure_optimizers


def test_a_file_written_for_transformers_runs_as_it_is(tmp_path):
    (path := tmp_path / "ds.json").write_text("// ours\n" + json.dumps(FOR_TRANSFORMERS, indent=2), encoding="utf-16")
    expected = run_ranks(fitted, 1, Warmed, "single")[0]
    assert_close(run_ranks(fitted, 2, Adam, DeepSpeedStrategy(config=path))[0], expected)


def from_the_file_alone():
    optimizer = {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.01}}
    config = {"train_batch_size": 12, "gradient_clipping": 0.1, "optimizer": optimizer}
    return fitted(Bare, DeepSpeedStrategy(config=config), global_batch_size=None)


def test_the_file_decides_what_the_trainer_and_the_module_leave_open():
    assert_close(run_ranks(from_the_file_alone, 2)[0], fitted(Adam, "single", gradient_clip_val=0.1))


def contradictions():
    def refusal(config, stage=None, **options):
        return error_of(lambda: fitted(Adam, DeepSpeedStrategy(stage=stage, config=config), **options))

    for config, options, ours in [
        ({"train_batch_size": 64}, {}, "global_batch_size=12"),
        ({"train_micro_batch_size_per_gpu": 2}, {}, "batch_size=4"),
        ({"gradient_accumulation_steps": 7}, {}, "3 micro-batch"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 0.5}, "gradient_clip_val=0.5"),
        ({"bf16": {"enabled": True}}, {}, "precision='32-true'"),
        ({"fp16": {"enabled": False}}, {"precision": "16-mixed"}, "precision='16-mixed'"),
        ({"zero_optimization": {"stage": 2}}, {"stage": 3}, "stage=3"),
        ({"optimizer": {"type": "SGD"}}, {}, "AdamW"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, {}, "lr=0.01"),
    ]:
        message = refusal(config, **options)
        assert f"config has {next(iter(config))}" in message, message
        assert ours in message, message
    assert "Did you mean 'gradient_clipping'?" in refusal({"gradient_cliping": 1})
    assert "offloads to the CPU only" in refusal({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}})
    assert "overlap_com" in refusal({"zero_optimization": {"overlap_com": True}})
    assert "Cannot read" in refusal("absent.json")
    assert "must hold a JSON object" in refusal(write(Path("empty.json"), ""))
    typed = {"train_batch_size": " Auto", "gradient_clipping": "0.5", "zero_optimization": {"stage": "3.0"}}
    meant = {"train_batch_size": "auto", "gradient_clipping": 0.5, "zero_optimization": {"stage": 3}}
    assert repr(DeepSpeedStrategy(config=typed).config) == repr(meant)

    class Thawing(Blocks):
        def on_train_epoch_start(self):
            self.net.head.requires_grad_(self.current_epoch > 0)

        def configure_model(self):
            self.net.head.requires_grad_(False)

    assert "none can be unfrozen" in error_of(fitted, Thawing, "deepspeed_stage_2")


def test_a_value_that_contradicts_the_trainer_is_an_error_that_names_both():
    run_ranks(contradictions, 1)


def hook_calls(strategy):
    calls = []

    class Recording(abreast.callbacks.Callback):
        pass

    for name in vars(abreast.callbacks.Callback):
        if name.startswith("on_"):
            setattr(Recording, name, lambda *_, name=name: calls.append(name))
    trainer(strategy=strategy, global_batch_size=12, callbacks=Recording()).fit(Linear(), rows(17), rows(5))
    return calls


def test_callbacks_are_called_as_under_ddp():
    assert run_ranks(hook_calls, 2, "deepspeed_stage_3") == run_ranks(hook_calls, 2, "ddp")


def test_a_plain_script_starts_its_ranks(tmp_path):
    script = """
        import os
        os.environ.pop("DS_ACCELERATOR", None)
        from support import Linear, rows, trainer
        trainer(strategy="deepspeed_stage_3", devices=2).fit(Linear(), rows(16))
    """
    code, output = run(write(tmp_path / "train.py", script), cwd=tmp_path)
    assert code == 0, output
    assert output.splitlines() == [
        "abreast: deepspeed_stage_3 on 2 CPU processes | 32-true | global batch 8 = 4 × 2 ranks × 1 | "
        "2 steps (2 an epoch) | seed 0"
    ]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("deepspeed_stage_1", {}), ("deepspeed_stage_2_offload", {}), ("deepspeed_stage_3", {"precision": "bf16-true"})],
)
def test_repeated_resumes_are_bit_for_bit(tmp_path, strategy, options):
    for broken, unbroken in run_ranks(interrupted, 2, tmp_path, strategy, [2, 4, 9], options):
        assert_close(broken, unbroken, 0)


def test_checkpoints_pass_between_zero_horovod_fsdp_and_one_process(tmp_path):
    attempts = [("fsdp", 2, 1), ("deepspeed_stage_2", 3, 3), ("horovod", 2, 5), ("deepspeed_stage_3", 3, 9)]
    for strategy, ranks, stop in attempts:
        run_ranks(attempt, ranks, tmp_path / "moved", strategy, stop)
    weights = run_ranks(loaded, 2, tmp_path / "moved", "deepspeed_stage_3")[0]
    main(["export", str(tmp_path / "moved"), "out"])
    assert_close(load_file("out/model.safetensors"), weights, 0)
    assert_close(attempt(tmp_path / "moved")[:2], attempt(tmp_path / "whole")[:2])


def loaded(root, strategy):
    job = trainer(strategy=strategy)
    job.validate(Rich(), rows(4), ckpt_path=root)
    return job.full_state_dict()


class Clamped(Blocks):
    def on_update_end(self):
        self.net.head.weight.data.clamp_(-0.1, 0.1)


def test_what_a_hook_writes_to_the_weights_is_not_undone():
    assert_close(run_ranks(fitted, 2, Clamped, "deepspeed_stage_2")[0], fitted(Clamped, "single"))


class Edited(Late):
    """Groups its weight decay by shape, keeps an average of its weights, and runs the model in the same hook."""

    def make(self):
        self.teacher = super().make().requires_grad_(False)
        return super().make()

    def on_update_end(self):
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.2, 0.2)
            for average, parameter in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                average.data.mul_(0.5).add_(parameter, alpha=0.5)
            self.net[2].bias.add_(self.teacher(torch.ones(6)) / 100)

    def configure_optimizers(self):
        matrices, rest = ([p for p in self.net.parameters() if (p.ndim > 1) == kind] for kind in (True, False))
        return torch.optim.SGD([{"params": matrices, "weight_decay": 0.5}, {"params": rest}], lr=0.1)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_3", tight(3)])
def test_at_stage_3_hooks_and_optimizers_see_whole_weights(strategy):
    assert_close(run_ranks(fitted, 2, Edited, strategy)[0], fitted(Edited, "single"))


class FilledThroughViews(Large):
    def make(self):
        net = super().make()
        for values in net.state_dict().values():
            values.uniform_(-0.01, 0.01)
        return net


def test_writes_through_views_under_zero_init_are_kept():
    weights = run_ranks(initial, 2, FilledThroughViews, "deepspeed_stage_3")[0][0]
    assert_close(weights, initial(FilledThroughViews, "single")[0], 0)


def test_the_weight_average_and_the_monitors_across_stages(tmp_path):
    check_watched(tmp_path, "deepspeed_stage_3", "deepspeed_stage_2", (2, 2))


@pytest.mark.parametrize("strategy", STAGES)
def test_the_table_of_optimizers_is_true(strategy):
    optimizer_matrix.check_column(optimizer_matrix.in_development, strategy, 2, optimizer_matrix.NOISY)


def test_each_kind_of_optimizer_is_right_or_refused():
    found = run_ranks(optimizer_matrix.outcomes, 2, unusual, "deepspeed_stage_3", ["Langevin"], timeout=200)[0]
    assert found == dict.fromkeys(unusual(), "yes") | OTHER_THAN_YES["pipeline"]


def test_each_kind_of_loader():
    run_ranks(partial(check_loaders, with_workers=False), 2, "deepspeed_stage_3", timeout=200)


@pytest.mark.parametrize(
    ("stage", "kinds"),
    [
        (2, [*models.WRITES, models.Penalty, models.FlaggedParameters]),
        (3, [models.LearnsFromItsTeacher, models.TeacherInPlace, models.PutsWeightsBack, models.FlaggedParameters]),
    ],
)
def test_writes_to_weights_are_kept(stage, kinds):
    run_ranks(models.check_sound, 2, tight(stage), kinds)


def test_noise_on_the_weights_is_that_of_one_process():
    found = run_ranks(models.fitted, 2, models.WeightNoise, tight(3))[0][0]
    assert_close(found, models.fitted(models.WeightNoise, "single")[0])


@pytest.mark.parametrize(
    ("stage", "kind", "words"),
    [
        (3, models.ClampsInTheStep, "writes to scale"),
        (3, models.ClampsInALayer, "writes to net.blocks.0.up.weight"),
        (3, models.Penalty, "gradient penalty"),
        (3, models.MixedTypes, "gain"),
        (2, models.GradientNoise, "reads the .grad of the Module's parameters"),
    ],
)
def test_what_zero_would_lose_is_refused(stage, kind, words):
    assert any(words in message for message in run_ranks(error_of, 2, models.fitted, kind, tight(stage)))


ON_SIMULATED_GPUS = """
    import torch
    from support import assert_close, plain_fit, rows, trainer
    from test_parallel.test_sharding import Blocks

    from abreast.strategies import DeepSpeedStrategy

    for stage in 1, 2, 3:
        for offload in False, True:
            strategy = DeepSpeedStrategy(stage=stage, offload_optimizer=offload)
            # The last update leaves a rank idle, which then has no loss to wait for.
            (job := trainer(accelerator="cuda", devices=2, strategy=strategy)).fit(Blocks(), rows(20))
            if weights := job.full_state_dict():
                assert_close(weights, plain_fit(Blocks(), rows(20, 8)))
"""


def test_on_simulated_gpus_offloaded_gradients_are_read_once_they_have_arrived(tmp_path):
    command = "-m", "simulated_cuda", 2, sys.executable, write(tmp_path / "train.py", ON_SIMULATED_GPUS)
    code, output = run(*command, cwd=tmp_path, gpus=True, env={"DS_ACCELERATOR": "cuda"})
    assert code == 0, output


def zeros_private_state(stage):
    """DeepSpeed's own engine, with none of Abreast's around it."""
    import deepspeed

    comm, rank = DistributedCommunicator(Topology(dist.get_rank(), 2), torch.device("cpu"), 60), dist.get_rank()
    weight, model, sent = torch.arange(9.0).view(3, 3), nn.Linear(3, 3, bias=False), []
    model.weight.data, plain = weight.clone(), set(vars(model))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    config["zero_optimization"] = {"stage": stage, **TIGHT}
    with connected(comm, 60), closing(Patches()) as patches:
        assert deepspeed.utils.groups._clone_world_group() is groups.own_group("cpu", 60, for_mesh=True)
        engine, zero, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config
        )
        compat.wrap_bucket_reduction(patches.wrap, zero, stage, lambda send, *a, **k: sent.append(send(*a, **k)))
        engine.backward(engine(torch.full((3,), 1.0 + 2 * rank)).sum())
        if stage == 3:
            start, master = piece_within(model.weight, compat.master_partition(zero, model.weight))
            gradient = piece_within(model.weight, compat.gradient_partition(zero, model.weight)).values
        else:
            (start, master), gradient = (
                compat.master_fragment(zero, model.weight),
                compat.gradient_fragment(model.weight),
            )
        assert sent and torch.equal(master, weight.view(-1)[start : start + len(master)])
        assert gradient[: len(master)].tolist() == [2] * len(master)
        # What is written to the master weights reaches the model with the next step.
        master.add_(10)
        engine.step()
        assert torch.equal(engine(torch.eye(3)).T, weight + 10 - 2)
        assert [
            name for name, value in vars(model.weight).items() if not compat.is_deepspeed_attribute(name, value)
        ] == []
        assert not any(compat.is_deepspeed_attribute(name, None) for name in plain)
        compat.remove_gradient_hooks(zero)
        patches.set(engine, "allreduce_gradients", lambda *_: None)
        engine.backward(engine(torch.ones(3)).sum())
        assert model.weight.grad is not None
    return len(master)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_contract_of_zeros_weights_gradients_and_hooks(stage):
    assert sum(run_ranks(zeros_private_state, 2, stage)) == 9


def zero_inits_hook():
    comm, built = DistributedCommunicator(Topology(dist.get_rank(), 2), torch.device("cpu"), 60), []

    def on_built(module, partition):
        built.append(type(module))
        if module.in_features == 3:
            partition(module)

    with connected(comm, 60):
        before = [dict(vars(cls)) for cls in (nn.Module, nn.Linear, torch.Tensor)]
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        with compat.classes_restored(), compat.make_zero_init(on_built, config_dict_or_path=config):
            layers = nn.Linear(3, 3), nn.Linear(2, 2)
        assert [dict(vars(cls)) for cls in (nn.Module, nn.Linear, torch.Tensor)] == before
    return built, [layer.weight.numel() for layer in layers]


def test_contract_of_zero_init():
    assert run_ranks(zero_inits_hook, 2)[0] == ([nn.Linear] * 2, [0, 4])


@pytest.mark.parametrize("stage", [2, 3])
def test_across_batch_and_running_statistics_match_a_plain_loop_and_exact_is_refused(stage):
    check_models(f"deepspeed_stage_{stage}", 2)
    check_statistics(f"deepspeed_stage_{stage}", 2)
    assert "cannot be used with DeepSpeed" in error_of(trainer, strategy=f"deepspeed_stage_{stage}", exact=True)


# The blocks' matrices are gathered for each pass, and their vectors after each step.
PARTLY_GATHERED = {"stage3_param_persistence_threshold": 5, "reduce_bucket_size": 1000}


def test_stage_3_sends_a_host_message_for_each_bucket_of_gradients_and_one_for_the_update():
    counts = run_ranks(host_messages, 2, tight(3, **PARTLY_GATHERED), False, 4, 9)[0]
    assert (counts[0] > 6, counts[-3:]) == (True, [3, 3, 3]), counts


@pytest.mark.parametrize("settings", [PARTLY_GATHERED, {"reduce_bucket_size": 30}], ids=["one_bucket", "several"])
def test_a_rank_that_leaves_stage_3s_static_schedule_gets_the_same_run(settings):
    run_ranks(take_detours, 2, tight(3, **settings), False, 5, "cpu", 6, timeout=240)
