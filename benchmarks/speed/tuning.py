"""One rank of a job in which three trainers take turns to tune distilgpt2 for an epoch of ragged text."""

import json
import random
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from hugging_face import trainer_of
from jobs import ROOT
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import abreast
from abreast.recipes import CausalLM, TextData

MODEL, ROWS = "distilbert/distilgpt2", 64


def ragged_texts():
    lines = (ROOT / "examples/data/notes-train.jsonl").read_text(encoding="utf-8").splitlines()
    words, generator = " ".join(json.loads(line)["text"] for line in lines).split(), random.Random(0)
    lengths = [min(60, 3 + int(generator.lognormvariate(2.2, 0.7))) for _ in range(ROWS + 16)]
    return [" ".join(words[(start := generator.randrange(len(words) - 60)) : start + length]) for length in lengths]


def clocked(net, times):
    """From the first forward pass to the end of the last optimizer step."""
    net.get_input_embeddings().register_forward_pre_hook(
        lambda *_: times.append(time.perf_counter()) if not times else None
    )
    return register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))


def ours(rows, grouped, times):
    class Clocked(CausalLM):
        def on_train_start(self):
            self.clock = clocked(self.net, times)

    class InOrder(TextData):
        def train_dataloader(self):
            shuffled = super().train_dataloader()
            return DataLoader(shuffled.dataset, self.batch_size, collate_fn=shuffled.collate_fn)

    task = Clocked(MODEL, warmup=0, weight_decay=0)
    data = (TextData if grouped else InOrder)(task, "train.jsonl", "val.jsonl", group_by_length=grouped, cache_dir="c")
    options = {"gradient_clip_val": 1.0, "limit_val_batches": 0, "enable_checkpointing": False, "seed": 0}
    abreast.Trainer(accelerator="cpu", max_epochs=1, **options).fit(task, data)
    task.clock.remove()
    return task.net


def theirs(library, rows, grouped, times):
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    order = "group_by_length" if grouped else "sequential"
    trainer = trainer_of(library, net, tokenizer, rows, ddp_backend="gloo", train_sampling_strategy=order)
    with clocked(net, times):
        trainer.train()
    return net


@torch.no_grad()
def held_out_loss(net):
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)([{"input_ids": row, "labels": row} for row in tokens[ROWS:]])
    return round(net.eval()(**batch).loss.item(), 3)


dist.init_process_group("gloo")
torch.set_num_threads(1)
tokenizer, texts = transformers.AutoTokenizer.from_pretrained(MODEL), ragged_texts()
tokenizer.pad_token = tokenizer.eos_token
tokens = [[*row, tokenizer.eos_token_id] for row in tokenizer(texts)["input_ids"]]
if dist.get_rank() == 0:
    for name, part in ("train", texts[:ROWS]), ("val", texts[ROWS:]):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
dist.barrier()
contenders = {"Abreast": ours, "HF Trainer": partial(theirs, "transformers"), "SFTTrainer": partial(theirs, "trl")}
untrained = held_out_loss(transformers.AutoModelForCausalLM.from_pretrained(MODEL))
result = {
    kind: {"speed": {name: [] for name in contenders}, "loss": {"untrained": untrained}}
    for kind in ("defaults", "grouped by length")
}
for number in range(int(sys.argv[1])):
    for kind, found in result.items():
        for name in sorted(contenders, reverse=number % 2):
            net = contenders[name](tokens[:ROWS], kind != "defaults", times := [])
            found["speed"][name].append(sum(map(len, tokens[:ROWS])) / (times[-1] - times[0]))
            if not number:
                found["loss"][name] = held_out_loss(net)
                assert found["loss"][name] < untrained
            del net
if dist.get_rank() == 0:
    Path("result.json").write_text(json.dumps(result))
