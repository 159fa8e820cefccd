"""What saves memory and time in fine-tuning: small checkpoints, 4-bit and narrow frozen weights, packs and chunks."""

from support import trainer
from tuning import make_rows, save_rows

from abreast.recipes import CausalLM, TextData

ROWS = make_rows("causal-lm", 8, 0)


def tuned(model, steps, root, resume=None, task=None, **options):
    """Each step takes all the rows, so their order does not matter."""
    task = CausalLM(model, **{"lora_rank": 2, "lr": 0.01, "warmup": 0, "schedule": "constant"} | (task or {}))
    job = trainer(max_steps=steps, max_epochs=None, default_root_dir=root, global_batch_size=8, **options)
    rows = save_rows(f"rows-{job.global_rank}.jsonl", ROWS)
    job.fit(
        task,
        TextData(task, rows, rows, batch_size=2, cache_dir="tokens") if not job.global_rank else None,
        ckpt_path=resume,
    )
    return job, task
