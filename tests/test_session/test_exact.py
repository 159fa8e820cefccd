"""`exact=True`: the bits of one process on any layout, or a refusal that names the cause."""

import dataclasses
import hashlib
import os
import random

import exact_jobs
import pytest
import torch
import torchmetrics
from exact_jobs import JOBS, Language, differences, newest_checkpoint, run_job, run_jobs, tokens, with_optimizer
from support import Linear, assert_close, error_of, extended, plain_fit, recorded_warnings, rows, trainer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler

import abreast
from abreast.callbacks import Callback
from abreast.cli import main
from abreast.engine.reduce.base import Gradients
from abreast.session import exact
from abreast.strategies import AutoStrategy, DDPStrategy, FSDPStrategy, Strategy
from abreast.strategies.memory import STATE_SHARE
from abreast.testing import check_conformance, run_ranks
from abreast.testing.data import Rows

QUICK = ["bf16-mixed", "branches", "skipped and dropped", "running statistics"]
COMPILED = [name for name in JOBS if "compiled" in name]
OTHERS = [name for name in JOBS if name not in QUICK + COMPILED]


def check_jobs(names, layouts, folder, accelerator="cpu"):
    def run_on(strategy, ranks):
        root = folder / f"{strategy}-{ranks}"
        return run_ranks(run_jobs, ranks, names, strategy, root, accelerator, timeout=500, on_gpus=accelerator != "cpu")

    (alone,) = run_on("single", 1)
    for layout in layouts:
        for results in run_on(*layout):
            found = {name: differences(alone[name], results[name]) for name in names}
            assert {name: places for name, places in found.items() if places} == {}, layout


def test_the_usual_jobs_have_the_bits_of_one_process(tmp_path):
    check_jobs(QUICK, [("ddp", 2), ("fsdp", 3)], tmp_path)


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize("half", [0, 1])
def test_every_job_has_the_bits_of_one_process(half, tmp_path):
    check_jobs((QUICK + OTHERS)[half::2], [("ddp_sharded", 3), ("fsdp", 2), ("hsdp", 4)], tmp_path)


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_compiled_jobs_have_the_bits_of_one_process(tmp_path):
    check_jobs(COMPILED, [("fsdp", 2)], tmp_path)


def unordered(strategy, root):
    return run_job("bf16-mixed", strategy, root, exact=False)["saved"]


def test_those_jobs_do_differ_without_it(tmp_path):
    assert run_ranks(unordered, 2, "ddp", tmp_path / "two")[0] != unordered("single", tmp_path / "one")


def leg(strategy, root, steps, accelerator):
    options = {"max_steps": steps, "micro_batches_per_step": 3, "log_every_n_steps": 7, "check_val_every_n_epoch": 10}
    return run_job("bf16-mixed", strategy, root, accelerator=accelerator, **options)


def check_a_moved_run(folder, steps, accelerator="cpu"):
    def run_on(strategy, ranks, name, until):
        return run_ranks(
            leg, ranks, strategy, folder / name, until, accelerator, timeout=400, on_gpus=accelerator != "cpu"
        )[0]

    layouts = ("ddp", 4), ("fsdp", 3), ("ddp_sharded", 3), ("hsdp", 4)
    legs = [run_on(*layout, "moved", steps * number // 4) for number, layout in enumerate(layouts, start=1)]
    alone = run_on("single", 1, "alone", steps)
    assert (legs[-1]["digest"], legs[-1]["saved"]) == (alone["digest"], alone["saved"])
    assert len({each["digest"] for each in legs}) == 4
    # Each leg also reports where it stops, which the unbroken run does not.
    reports = [report for each in legs for report in each["reports"]]
    assert [report for report in alone["reports"] if report not in reports] == []
    return alone


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_300_steps_in_bf16_through_four_layouts_end_with_the_digest_of_one_process(tmp_path):
    losses = [float.fromhex(m["loss"]) for span, _, m in check_a_moved_run(tmp_path, 300)["reports"] if span == "epoch"]
    assert losses[-1] < losses[0] / 4


def drawn_job(seed, strategy, root, steps):
    draw = random.Random(seed)
    width, depth, size = draw.randint(1, 40), draw.randint(1, 3), draw.randint(1, 7)
    precision = draw.choice(["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
    strategy = DDPStrategy(bucket_cap_mb=draw.uniform(0.0001, 0.01)) if strategy == "ddp" else strategy
    torch.manual_seed(seed)
    options = {"micro_batches_per_step": size, "precision": precision, "max_steps": steps, "seed": seed}
    found = exact_jobs.fit(Language(width, depth), root, strategy, **options)
    return found["digest"], found["saved"], found["reports"][-1]


@pytest.mark.parametrize("seed", [0, 1, *map(extended, range(2, 8))])
def test_any_sizes_on_any_two_layouts(seed, tmp_path):
    draw = random.Random(seed)
    for steps in draw.randint(1, 4), 5:
        strategy = draw.choice(["ddp", "ddp_sharded", "fsdp", "hsdp"])
        ranks = 4 if strategy == "hsdp" else draw.randint(2, 4)
        moved = run_ranks(drawn_job, ranks, seed, strategy, tmp_path / "moved", steps)
    assert moved == [drawn_job(seed, "single", tmp_path / "alone", 5)] * ranks


class ExactDDP(DDPStrategy):
    def amend(self, settings):
        return dataclasses.replace(settings, exact=True)


class ExactFSDP(FSDPStrategy):
    amend = ExactDDP.amend


@pytest.mark.extended
@pytest.mark.parametrize(("strategy", "ranks"), [(ExactDDP(), 1), (ExactDDP(), 3), (ExactFSDP(), 2)])
def test_it_is_still_the_run_of_a_plain_loop(strategy, ranks):
    cases = ["token_weights_with_accumulation_and_clipping", "branches", "skipped_batches", "nan_on_one_rank"]
    check_conformance(strategy, cases, ranks, through=("trainer", "session"))


def adversarial(strategy, root, steps):
    options = {"micro_batches_per_step": 3, "log_every_n_steps": 4, "default_root_dir": root, "seed": 0}
    with abreast.Session(
        strategy=strategy, exact=True, precision="bf16-mixed", enable_progress_bar=False, **options
    ) as run:
        maker = run.setup_model(lambda: nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 6)))
        critic = run.setup_model(lambda: nn.Sequential(nn.Linear(6, 7), nn.Dropout(0.2), nn.Linear(7, 1)))
        of_maker, of_critic = (run.setup_optimizer(torch.optim.Adam(m.parameters(), 0.01)) for m in (maker, critic))
        batches = run.setup_loader(rows(70, shuffle=True))
        run.resume()
        for batch in batches.until(step=steps):
            run.forward_backward(batch, lambda micro: critic(micro[0]).square().mean())
            run.forward_backward(batch, lambda micro: critic(maker(torch.randn_like(micro[0])).detach()).mean())
            run.log("norm", run.optimizer_step(of_critic, max_norm=0.3))
            result = run.forward_backward(batch, lambda micro: -critic(maker(torch.randn_like(micro[0]))).mean())
            nn.utils.clip_grad_norm_(maker.parameters(), 0.1)
            run.optimizer_step(of_maker)
            run.log("loss", result.loss)
        run.save()
        run.evaluate(rows(21), lambda micro: critic(maker(micro[0])).mean())
    return run.digest, run.metrics, exact_jobs.saved_tensors(root)


def test_a_session_with_two_models_moves_between_layouts(tmp_path):
    run_ranks(adversarial, 2, "ddp", tmp_path / "moved", 3)
    assert run_ranks(adversarial, 3, "fsdp", tmp_path / "moved", 6) == [adversarial("single", tmp_path / "one", 6)] * 3


class Pretrained(Language):
    def __init__(self, kind):
        import transformers

        abreast.Module.__init__(self)
        sizes = {
            "vocab_size": 37,
            "pad_token_id": 0,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "hidden_size": 12,
        }
        own = {
            "llama": {"intermediate_size": 21, "attention_dropout": 0.1},
            "t5": {"d_kv": 6, "d_ff": 21, "num_decoder_layers": 3, "decoder_start_token_id": 0},
        }
        config = transformers.AutoConfig.for_model(kind, **sizes, **own[kind])
        self.net = (
            transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
        ).from_config(config)

    def loss(self, batch, index):
        return self.net(input_ids=batch[0], labels=batch[1], use_cache=False).loss


def pretrained(strategy, root):
    found = {}
    for kind, precision, reentrant in (
        ("llama", "bf16-mixed", None),
        ("t5", "32-true", None),
        ("t5", "bf16-mixed", True),
    ):
        torch.manual_seed(0)
        module = Pretrained(kind)
        if reentrant:
            module.net.gradient_checkpointing_enable({"use_reentrant": True})
        found[kind, precision] = exact_jobs.fit(module, root / kind / precision, strategy, precision=precision)
    return found


@pytest.mark.extended
def test_transformers_models_with_tensors_that_all_blocks_read(tmp_path):
    assert run_ranks(pretrained, 3, "fsdp", tmp_path / "three")[0] == pretrained("single", tmp_path / "one")


def test_the_digest_is_printed_saved_and_as_documented(tmp_path, capsys):
    job = trainer(exact=True, default_root_dir=tmp_path)
    job.fit(module := Linear(), rows(16))
    lines = [
        f"{name} {value.dtype} {list(value.shape)} {hashlib.sha256(value.numpy().tobytes()).hexdigest()}\n"
        for name, value in sorted(module.state_dict().items())
    ]
    assert job.digest == hashlib.sha256("".join(lines).encode()).hexdigest()
    assert f"the weights' digest is {job.digest}" in "".join(capsys.readouterr())
    main(["inspect", str(newest_checkpoint(tmp_path).folder)])
    assert f"digest     {job.digest}" in capsys.readouterr().out
    assert_close(module.state_dict(), plain_fit(Linear(), rows(16)), 1e-6)


def test_an_ordinary_run_has_no_digest(tmp_path):
    job = trainer(default_root_dir=tmp_path)
    job.fit(Linear(), rows(16))
    assert (job.digest, "exact" in newest_checkpoint(tmp_path).manifest) == (None, False)


class Settings(Callback):
    @staticmethod
    def now():
        flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
        return torch.get_num_threads(), *flags, os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    def on_update_end(self, trainer, module):
        self.seen = self.now()


def test_threads_and_deterministic_kernels_are_set_for_the_call_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, seen = Settings.now(), []
    for steps, threads in (1, 3), (2, None):
        options = {"exact_threads": threads, "max_steps": steps, "callbacks": [settings := Settings()]}
        trainer(exact=True, default_root_dir=tmp_path, **options).fit(Linear(), rows(16), ckpt_path="last")
        seen.append(settings.seen)
    assert seen == [(3, True, False, ":4096:8" if torch.__version__ < "2.10" else before[3])] * 2
    assert Settings.now() == before


@pytest.mark.parametrize(
    ("options", "other", "message"),
    [
        ({}, {"hardware": "Another CPU"}, "the hardware was Another CPU and is now"),
        ({}, {"torch": "2.0.0"}, "torch's version was 2.0.0 and is now"),
        ({"exact_threads": 2}, {}, "exact_threads was 1 and is now 2"),
        ({"precision": "bf16-mixed"}, {}, "precision was 32-true and is now bf16-mixed"),
        ({"exact": False}, {}, "The saved run is exact and this run is not"),
        ({}, {}, None),
    ],
)
def test_a_resume_says_where_the_bits_may_part(options, other, message, tmp_path, monkeypatch):
    platform = exact.platform_of
    with monkeypatch.context() as patch:
        patch.setattr("abreast.session.checkpointing.snapshot.platform_of", lambda device: platform(device) | other)
        trainer(exact=True, max_steps=2, default_root_dir=tmp_path).fit(Linear(), rows(16))
    with recorded_warnings() as messages:
        trainer(**{"exact": True} | options, max_steps=3, default_root_dir=tmp_path).fit(
            Linear(), rows(16), ckpt_path="last"
        )
    parting = [text for text in messages if "bits may part" in text]
    assert [message in text and "at step 2" in text for text in parting] == [True] * bool(message)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strategy": "tensor_parallel"}, "tensor parallelism: it splits the sums"),
        ({"strategy": "pipeline"}, "pipeline parallelism"),
        ({"strategy": "dp"}, "strategy='dp': it cuts each batch"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
        ({"strategy": DDPStrategy(ddp_comm_hook=fp16_compress_hook)}, "ddp_comm_hook"),
    ],
)
def test_a_layout_that_sums_in_its_own_order_is_refused_before_any_rank_starts(options, cause):
    assert f"exact=True cannot be used with {cause}" in error_of(trainer, exact=True, devices=2, **options)


def test_bad_arguments():
    assert "exact must be True or False" in error_of(trainer, exact="yes")
    assert "exact_threads is for exact=True" in error_of(trainer, exact_threads=2)
    assert "exact_threads" in error_of(trainer, exact=True, exact_threads=0)


def holding(layer, use=lambda layer, batch: layer(batch[0])):
    class Holder(Linear):
        def __init__(self):
            super().__init__()
            self.held = layer

        def loss(self, batch):
            return super().loss(batch) + use(self.held, batch).sum()

    return Holder()


class Gathering(Linear):
    def loss(self, batch):
        return self.all_gather(self.net(batch[0])).mean()


class OwnSum(Strategy):
    def build_engine(self, module, comm, settings):
        engine = super().build_engine(module, comm, settings)
        engine.track_gradients = Gradients
        return engine


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (lambda: holding(nn.SyncBatchNorm(6)), "held, a SyncBatchNorm"),
        (lambda: holding(nn.Embedding(2, 2, max_norm=1.0)), "max_norm in held"),
        (lambda: holding(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))), "changes the buffer held.param"),
        (lambda: holding(torch.Generator(), lambda own, _: torch.rand(1, generator=own)), "the generator held"),
        (lambda: holding(torchmetrics.PearsonCorrCoef()), "torchmetrics' PearsonCorrCoef"),
        (lambda: holding(None, lambda *_: torch.ones(2).put_(torch.tensor([0]), torch.ones(1))), "put_: torch has no"),
        (
            lambda: holding(nn.Linear(2, 2), lambda layer, _: layer.bias.data.mul_(0.9)),
            "writes to the weight held.bias",
        ),
        (Gathering, "all_gather"),
    ],
)
def test_a_model_whose_bits_would_follow_the_layout_is_refused_before_its_first_step(module, cause):
    module = module()
    before = module.net.weight.clone()
    assert cause in error_of(trainer(exact=True).fit, module, rows(16))
    assert torch.equal(module.net.weight, before)


@pytest.mark.parametrize("is_exact", [False, True])
def test_one_process_trains_lazy_layers(is_exact):
    module = with_optimizer(torch.optim.AdamW)()
    module.head = nn.LazyLinear(37)
    job = trainer(exact=is_exact, max_steps=2)
    job.fit(module, tokens(9))
    assert job.optimizers[0].state[module.head.weight]["step"] == 2


def test_a_plug_in_that_sums_its_own_way_is_refused():
    assert "sums in an order of its own" in error_of(trainer(exact=True, strategy=OwnSum()).fit, Linear(), rows(16))


class ShardedByHand(Language):
    def configure_model(self):
        fully_shard(self.blocks[0], mesh=self.device_mesh["shard"])


def refusals_on_ranks():
    split = rows(16, sampler=DistributedSampler(Rows(16)))
    inner = FSDPStrategy(wrap_policy=lambda name, _: name.endswith("up"))
    return [
        error_of(trainer(exact=True).fit, Linear(), split),
        error_of(trainer(exact=True).fit, Linear(), rows(16), abreast.data.split_by_user(rows(16))),
        error_of(trainer(exact=True, strategy="fsdp").fit, ShardedByHand(), tokens(9)),
        error_of(trainer(exact=True, strategy=inner, compile="eager").fit, Language(), tokens(9)),
    ]


def test_what_only_several_ranks_show_is_refused():
    causes = (
        "training data that is already split",
        "validation data that is already",
        "fully_shard",
        "inside a compiled",
    )
    for messages in run_ranks(refusals_on_ranks, 2):
        assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 4, messages


def chosen_by_auto(exact):
    # Room for 4.5 copies of the weights: DDP with Adam needs 4, and 5.5 if it is exact.
    memory_gb = sum(parameter.nbytes for parameter in Language().parameters()) * 4.5 / STATE_SHARE / 1e9
    job = trainer(strategy=AutoStrategy(memory_gb=memory_gb), exact=exact, max_steps=1)
    with recorded_warnings():
        job.fit(Language(), tokens(9))
    return job.strategy.name


def test_auto_counts_the_extra_gradients():
    assert [run_ranks(chosen_by_auto, 2, exact)[0] == "ddp" for exact in (False, True)] == [True, False]
