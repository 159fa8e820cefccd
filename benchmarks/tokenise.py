"""The time and the peak memory of reading and tokenising a file, for ten times and a hundred times the rows."""

import json
import random
import resource
import tempfile
import time
from pathlib import Path

from abreast.recipes import CausalLM, TextData
from abreast.testing import run_ranks

NOTES = Path(__file__).parent.parent / "examples/data/notes-train.jsonl"


def prepare(path):
    task = CausalLM("distilbert/distilgpt2")
    task.tokenizer("Loaded before the clock starts.")
    started = time.perf_counter()
    TextData(task, path, cache_dir="tokens").prepare_data()
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    notes = [json.loads(line)["text"] for line in NOTES.read_text().splitlines()]
    generator = random.Random(0)
    for rows in 3_000, 30_000, 300_000:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps({"text": f"{n}. {generator.choice(notes)}"}) + "\n" for n in range(rows))
            file.flush()
            ((seconds, megabytes),) = run_ranks(prepare, 1, file.name, timeout=900)
        print(f"| {rows:,} | {seconds:.1f} s | {megabytes:.0f} MB |")
