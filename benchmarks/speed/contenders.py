"""Each trains a model on all the batches, in the job that this process is in, and logs its loss every 50 steps.

One that shards the model returns the whole weights. Most hand-written loops are generators that pause after each step.
"""

import inspect
import json
import logging
import os
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from work import RATE, Branching

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOG_EVERY = 50


def own_share(batches, device):
    sampler = DistributedSampler(batches, RANKS, RANK, shuffle=False)
    return DataLoader(batches, batch_size=None, sampler=sampler, pin_memory=device == "cuda")


def log(step, loss):
    if step % LOG_EVERY == 0 and RANK == 0:
        with open("loss.jsonl", "a") as file:
            print(json.dumps({"step": step, "loss": loss.item()}), file=file)


def loop(model, optimizer, batches, device="cpu"):
    for step, batch in enumerate(own_share(batches, device), start=1):
        if device == "cpu":
            loss = model(**batch)
        else:
            with torch.autocast(device, torch.bfloat16):
                loss = model(**{name: value.to(device, non_blocking=True) for name, value in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)
        yield


def run(train, model, batches, device):
    """Any contender, to its end."""
    result = train(model, batches, device)
    try:
        while inspect.isgenerator(result):
            next(result)
    except StopIteration as end:
        return end.value
    return result


def plain(model, batches, device, tuned=False):
    model.to(device)
    options = {"gradient_as_bucket_view": tuned, "find_unused_parameters": isinstance(model, Branching)}
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **options) if RANKS > 1 else model
    yield from loop(wrapped, torch.optim.AdamW(model.parameters(), RATE, fused=tuned or None), batches, device)


def steps_of(base, model):
    class Task(base):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, batch_idx):
            loss = self.model(**batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    return Task()


def ours(model, batches, device, strategy="auto", **options):
    import abreast

    options |= {"precision": "bf16-mixed"} if device == "cuda" else {}
    trainer = abreast.Trainer(accelerator=device, devices=RANKS, strategy=strategy, max_epochs=1, **options)
    trainer.fit(steps_of(abreast.Module, model), DataLoader(batches, batch_size=None))
    return {name.removeprefix("model."): value for name, value in trainer.full_state_dict().items()}


def own_loop(model, batches, device, strategy="auto"):
    import abreast

    options = {"precision": "bf16-mixed"} if device == "cuda" else {}
    with abreast.Session(accelerator=device, devices=RANKS, strategy=strategy, **options) as run:
        optimizer = run.setup_optimizer(torch.optim.AdamW(run.setup_model(model).parameters(), RATE))
        for batch in run.setup_loader(DataLoader(batches, batch_size=None)):
            result = run.forward_backward(batch, lambda micro: model(**micro))
            run.optimizer_step(optimizer)
            run.log("loss", result.loss)
        return run.full_state_dict()


def lightning(model, batches, device, is_replaced=False):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = {"precision": "bf16-mixed"} if device == "cuda" else {}
    logger = lightning.pytorch.loggers.CSVLogger(".")
    trainer = lightning.Trainer(accelerator=device, devices=RANKS, max_epochs=1, logger=logger, **options)
    loader = DataLoader(batches, batch_size=None) if is_replaced else own_share(batches, device)
    trainer.fit(steps_of(lightning.LightningModule, model), loader)


def hugging_face(model, batches, device):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs)

    # The same optimization as the others'. Its AdamW is fused by default.
    same = {"learning_rate": RATE, "weight_decay": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings = transformers.TrainingArguments(
        "hugging-face",
        **same,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        ddp_backend="gloo" if RANKS > 1 and device == "cpu" else None,
        ddp_find_unused_parameters=False,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        logging_steps=LOG_EVERY,
        save_strategy="no",
        remove_unused_columns=False,
    )
    Trainer(model, settings, train_dataset=batches, data_collator=lambda one: one[0]).train()


def replaced(train, *arguments, **options):
    import abreast

    with abreast.replace_trainer():
        train(*arguments, **options)


def accelerate(model, batches, device):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision="bf16" if device == "cuda" else None)
    loader = DataLoader(batches, collate_fn=lambda one: one[0])
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE), loader)
    for step, batch in enumerate(loader, start=1):
        loss = model(**batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def fsdp(model, batches, device, fused=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (RANKS,))
    for unit in *model.blocks, model:
        fully_shard(unit, mesh=mesh)
    yield from loop(model, torch.optim.AdamW(model.parameters(), RATE, fused=fused), batches)
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def deepspeed(model, batches, device, stage, fused=None):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    # Its default buckets have 500 million elements, which no one who drives it on a small model would keep.
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size")[: 1 + (stage < 3)], 2_000_000)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused)
    config["zero_optimization"] = {"stage": stage, **buckets}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step, batch in enumerate(own_share(batches, device), start=1):
        loss = engine(**batch)
        engine.backward(loss)
        engine.step()
        log(step, loss)
    weights = {name: safe_get_full_fp32_param(value).clone() for name, value in model.named_parameters()}
    engine.destroy()
    return weights


def horovod(model, batches, device, fused=None):
    import horovod.torch as hvd

    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused)
    yield from loop(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()), batches)


def xla(model, batches, device, fused=False):
    import torch_xla
    from torch_xla import runtime
    from torch_xla.amp import syncfree
    from torch_xla.distributed import spmd

    runtime.use_spmd()
    mesh = spmd.Mesh(list(range(count := runtime.global_runtime_device_count())), (count,), ("data",))
    # XLA's own AdamW is one operation for each parameter, if it is told whether to skip the step.
    kind = syncfree.AdamW if fused else partial(torch.optim.AdamW, capturable=True)
    optimizer = kind(model.to("xla").parameters(), RATE)
    options = {"found_inf": torch.zeros((), device="xla")} if fused else {}
    for step, batch in enumerate(own_share(batches, device), start=1):
        batch = {name: value.to("xla") for name, value in batch.items()}
        for value in batch.values():
            spmd.mark_sharding(value, mesh, ("data", None))
        loss = model(**batch)
        loss.backward()
        optimizer.step(**options)
        optimizer.zero_grad()
        torch_xla.sync()
        log(step, loss)
        yield


def ours_on_xla(model, batches, device):
    import abreast

    trainer = abreast.Trainer(accelerator="xla", max_epochs=1)
    trainer.fit(steps_of(abreast.Module, model), DataLoader(batches, batch_size=None))


def beside(by_hand, strategy):
    return {
        "by hand": by_hand,
        "by hand, fused": partial(by_hand, fused=True),
        "Abreast": partial(ours, strategy=strategy),
    }


def with_exact(strategy, micro_batches):
    fit = partial(ours, strategy=strategy, accumulate_grad_batches=micro_batches)
    return {"Abreast": fit, "exact": partial(fit, exact=True)}


PEERS = {"Lightning": lightning, "HF Trainer": hugging_face, "Accelerate": accelerate}
LOOPS = {"plain": plain, "tuned loop": partial(plain, tuned=True), "Abreast": ours}
# The first of each is the measure of the others.
FIELDS = {
    "all": LOOPS | PEERS,
    "loops": LOOPS,
    "tuned": {name: LOOPS[name] for name in ("tuned loop", "Abreast")},
    "replacing Lightning": {"its own loop": lightning, "replaced": partial(replaced, lightning, is_replaced=True)},
    "replacing transformers": {"its own loop": hugging_face, "replaced": partial(replaced, hugging_face)},
    "session": {"Trainer": ours, "Session": own_loop},
    "session, fsdp": {"Trainer": partial(ours, strategy="fsdp"), "Session": partial(own_loop, strategy="fsdp")},
    **{
        f"exact, {name}, {n} a rank": with_exact(name, n)
        for name in ("single", "ddp", "ddp_sharded", "fsdp")
        for n in (1, 4)
    },
    "fsdp": beside(fsdp, "fsdp"),
    "fsdp, fused": {"by hand, fused": partial(fsdp, fused=True), "Abreast": partial(ours, strategy="fsdp")},
    "ddp, tuned": {"tuned loop": LOOPS["tuned loop"], "Abreast": partial(ours, strategy="ddp")},
    **{f"deepspeed_stage_{n}": beside(partial(deepspeed, stage=n), f"deepspeed_stage_{n}") for n in (1, 2, 3)},
    "horovod": beside(horovod, "horovod"),
    "xla": {"by hand": xla, "by hand, fused": partial(xla, fused=True), "Abreast": ours_on_xla},
}
# The loop that the contenders of a field take turns with, every few steps.
REFERENCES = {
    "all": LOOPS["tuned loop"],
    "tuned": LOOPS["tuned loop"],
    "ddp, tuned": LOOPS["tuned loop"],
    "fsdp, fused": partial(fsdp, fused=True),
    "xla": partial(xla, fused=True),
}


def join(field):
    if field == "horovod":
        import abreast

        # Starts Horovod as horovodrun would, and with its own default, which gradients sent one by one need.
        os.environ["HOROVOD_FUSION_THRESHOLD"] = str(128 << 20)
        abreast.Trainer(accelerator="cpu", strategy="horovod").connect()
    elif RANKS > 1:
        dist.init_process_group("gloo")
