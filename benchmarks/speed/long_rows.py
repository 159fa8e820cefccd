"""One library's peak memory over two steps on long rows with a large vocabulary. Linux only."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
import transformers
from hugging_face import trainer_of

import abreast
from abreast.recipes import CausalLM, TextData

VOCABULARY, LENGTH, BATCH, STEPS = 150_000, 2048, 2, 2
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}


def ours():
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    task = CausalLM("model", warmup=0, weight_decay=0)
    data = TextData(task, "rows.jsonl", "rows.jsonl", batch_size=BATCH, cache_dir="tokens")
    options = {"gradient_clip_val": 1.0, "limit_val_batches": 0, "enable_checkpointing": False}
    trainer = abreast.Trainer(accelerator="cpu", max_epochs=1, **options)
    trainer.fit(task, data)
    return trainer.callback_metrics["loss"]


def theirs(library):
    net = transformers.AutoModelForCausalLM.from_pretrained("model")
    return trainer_of(library, net, tokenizer, rows, per_device_train_batch_size=BATCH).train().training_loss


torch.manual_seed(0)
config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)
transformers.LlamaForCausalLM(config).save_pretrained("model")
(tokenizer := transformers.ByT5Tokenizer()).save_pretrained("model")
# The same batch at each step, so that the order of the rows does not matter.
rows = torch.randint(3, VOCABULARY, (1, LENGTH)).tolist() * BATCH * STEPS
started = time.perf_counter()
loss = ours() if sys.argv[1] == "abreast" else theirs(sys.argv[1])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
result = {"peak GB": round(peak / 1e9, 2), "seconds": round(time.perf_counter() - started), "loss": round(loss, 5)}
Path("result.json").write_text(json.dumps(result))
