"""Jobs on CUDA: which GPU a rank and a tensor get, what is asked of NCCL and of the host, and a GPU that is stuck."""

import json
from contextlib import nullcontext

import pytest
import simulated_cuda
import torch
import torch.distributed as dist
from support import (
    Linear,
    assert_close,
    error_of,
    extended,
    finish,
    free_port,
    plain_fit,
    rows,
    run,
    start,
    trainer,
    write,
)
from test_engine.test_reduction import Deep
from test_gpu import on_gpus
from test_launch.test_clusters import LOOPBACK, PODS

import abreast
from abreast.checkpoint.staging import Stage
from abreast.distributed import groups
from abreast.errors import RankLostError

pytestmark = pytest.mark.gpu
simulated = pytest.mark.skipif(not simulated_cuda.is_active(), reason="needs the simulated device's records")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def fit_from(place, strategy):
    """Also returns the size of the largest broadcast that went over gloo."""
    broadcast, sizes = dist.broadcast, [0]
    dist.broadcast = lambda tensor, **options: (
        sizes.append(tensor.nbytes * tensor.is_cpu) or broadcast(tensor, **options)
    )
    model = Deep().to(place)
    with torch.no_grad():
        model.net[0].weight.add_(dist.get_rank())
    (job := trainer(accelerator="cuda", strategy=strategy)).fit(model, rows(32))
    return job.full_state_dict(), max(sizes)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "pipeline"])
@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_a_model_starts_from_rank_zeros_weights_wherever_the_script_has_put_it(place, strategy):
    weights, over_gloo = on_gpus(fit_from, 2, place, strategy)[0]
    assert_close(weights, plain_fit(Deep(), rows(32, 4 if strategy == "pipeline" else 8)))
    assert over_gloo == 0


def broadcast_tensors():
    (job := trainer(accelerator="cuda", strategy="ddp")).fit(model := Linear(), rows(8))
    own = torch.full((2,), float(job.global_rank), device=model.device)
    received = job.broadcast({"on_gpu": own, "on_host": own.cpu()}, src=1)
    return received["on_gpu"].device == model.device, received["on_host"].is_cpu, received["on_gpu"].tolist()


def test_a_broadcast_tensor_arrives_on_each_ranks_own_gpu():
    assert on_gpus(broadcast_tensors, 2) == [(True, True, [1, 1])] * 2


def fit_with_a_network_fault():
    def refuse(*args, **options):
        raise dist.DistBackendError("NCCL error: socketPollConnect: connect returned Connection refused")

    broadcast = dist.broadcast
    dist.broadcast = lambda tensor, **options: (refuse if tensor.is_cuda else broadcast)(tensor, **options)
    with pytest.raises((dist.DistBackendError, RankLostError)) as caught:
        trainer(accelerator="cuda", strategy="ddp").fit(Linear(), rows(8))
    return str(caught.value)


def test_nccls_own_error_is_what_the_user_reads():
    for message in on_gpus(fit_with_a_network_fault, 2):
        assert "socketPollConnect" in message
        assert "is_global_zero" not in message


def calls_of_nccl(strategy):
    from simulated_cuda import nccl

    trainer(accelerator="cuda", strategy=strategy).fit(Deep(), rows(32))
    splits = nccl.calls.count("split")
    nccl.calls.clear()
    groups.destroy_groups()
    return splits, nccl.calls


@simulated
@pytest.mark.parametrize("strategy", ["fsdp", "hsdp"])
def test_the_world_is_not_split_for_each_rank_and_communicators_are_aborted_together(strategy):
    for splits, (first, *aborts, last) in on_gpus(calls_of_nccl, 4, strategy):
        assert splits <= 2
        assert (first, set(aborts), last) == ("group_start", {"abort"}, "group_end")


def test_a_checkpoints_staging_memory_is_pinned_outside_torchs_allocator():
    torch.cuda.init()
    # On the simulated device, nothing counts as pinned until torch has pinned something itself.
    torch.zeros(1).pin_memory()
    before, stage = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0), Stage()
    stage.reserve(2**20 + 4096, pinned=True)
    assert stage._block.is_pinned()
    assert stage._block.untyped_storage().nbytes() == 2**20 + 4096
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) == before


@simulated
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_gpu_that_only_emulates_bfloat16_is_told_to_use_float16(monkeypatch, precision):
    from simulated_cuda.bindings import properties

    monkeypatch.setattr(properties, "major", 7)
    assert torch.cuda.is_bf16_supported()
    assert "Use '16-mixed'" in error_of(
        trainer(accelerator="cuda", devices=1, precision=precision).fit, Linear(), rows(4)
    )


STUCK = """
    import sys, torch
    from abreast.callbacks import ModelCheckpoint
    from support import Linear, rows, trainer

    where, devices = sys.argv[1], int(sys.argv[2])

    class Task(Linear):
        def on_update_end(self):
            if self.global_step == 2:
                # Long and busy, but never stuck.
                for _ in range(60 * (where == "slow")):
                    torch.cuda._sleep(2 * 10**8)
                    torch.cuda.synchronize()
                torch.cuda._sleep(10**12 * (where != "slow"))
                if where == "hook":
                    self.net.weight.sum().item()

        def on_save_checkpoint(self, checkpoint):
            torch.cuda._sleep(10**12 * (where == "checkpoint"))

    if where == "checkpoint":
        del Task.on_update_end
    saving = [ModelCheckpoint(every_n_train_steps=2)]
    options = {"hang_timeout": 3, "default_root_dir": ".", "callbacks": saving if where == "checkpoint" else []}
    trainer(accelerator="cuda", devices=devices, **options).fit(Task(), rows(32))
"""


@pytest.mark.parametrize(
    ("where", "devices"),
    [
        ("metrics", 1),
        extended("checkpoint", 1),
        extended("hook", 1),
        pytest.param("metrics", 2, marks=[two_gpus, pytest.mark.extended]),
    ],
)
def test_a_stuck_gpu_ends_the_job(tmp_path, where, devices):
    code, output = run(write(tmp_path / "train.py", STUCK), where, devices, cwd=tmp_path, gpus=True)
    assert code != 0
    assert output.count("The job is stuck") == 1, output
    assert "waiting for its GPU" in output


@pytest.mark.extended
def test_a_hook_that_keeps_the_gpu_busy_for_long_is_waited_for(tmp_path):
    code, output = run(write(tmp_path / "train.py", STUCK), "slow", 1, cwd=tmp_path, gpus=True)
    assert code == 0, output


def start_tasks(folder, visible):
    """As `srun` with a wrapper, or with --gpu-bind, does: each task sees one GPU."""
    step = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(free_port())}
    options = json.dumps({"accelerator": "cuda", "devices": 2})
    script = f"import support as s; s.trainer(**{options}).fit(m := s.Linear(), s.rows(16)); print(m.device)"
    places = (
        {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n), "CUDA_VISIBLE_DEVICES": gpu} for n, gpu in enumerate(visible)
    )
    tasks = [start("-c", script, cwd=folder, env=step | place | LOOPBACK, gpus=True) for place in places]
    return [finish(task) for task in tasks]


@two_gpus
def test_tasks_that_each_see_one_gpu_train_together(tmp_path):
    for code, output in start_tasks(tmp_path, "01"):
        assert (code, output.splitlines()[-1]) == (0, "cuda:0"), output


@pytest.mark.extended
def test_tasks_that_see_the_same_gpu_are_refused(tmp_path):
    codes, outputs = zip(*start_tasks(tmp_path, "00"), strict=True)
    assert all(codes)
    assert "Start one process for each GPU" in "".join(outputs)


@two_gpus
@pytest.mark.parametrize("more", [{}, {"PET_NNODES": "1", "PET_NODE_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}])
def test_a_pod_never_uses_one_of_its_gpus_in_silence(monkeypatch, more):
    for name, value in {**PODS, "PET_NPROC_PER_NODE": "auto", **more}.items():
        monkeypatch.setenv(name, value)
    assert f"{torch.cuda.device_count()} ranks in each pod" in error_of(trainer, accelerator="cuda")


FINETUNE = """
    import pathlib, sys, tuning
    arguments = tuning.make_job(pathlib.Path.cwd(), "causal-lm", "llama")
    tuning.finetune(arguments, "--trainer.accelerator=cuda", "--trainer.devices=1", *sys.argv[1:])
"""


@pytest.mark.extended
def test_fine_tuning_needs_no_kernels_from_the_hub(tmp_path):
    pytest.importorskip("peft")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    code, output = run(write(tmp_path / "tune.py", FINETUNE), cwd=tmp_path, gpus=True, env=offline)
    assert code == 0, output


def with_transformers(options):
    """With `options=None`, on the library's own loop and on the CPU."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (10, 5))]
    plan = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    with nullcontext() if options is None else abreast.replace_trainer(global_batch_size=4, **options):
        arguments = transformers.TrainingArguments("out", **plan, optim="sgd", learning_rate=0.1, use_cpu=not options)
        (job := transformers.Trainer(model, arguments, train_dataset=data)).train()
        loss = job.evaluate(data)["eval_loss"]
    return model.device.type, loss, {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.extended
@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("fsdp", 2)])
def test_a_replaced_trainer_of_transformers(strategy, ranks):
    device, *result = on_gpus(with_transformers, ranks, {"strategy": strategy})[0]
    assert device == "cuda"
    assert_close(result, list(with_transformers(None)[1:]))
