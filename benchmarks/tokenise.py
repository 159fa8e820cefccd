"""The time and the peak memory of reading and tokenising a file, for ten times and a hundred times the rows."""

import json
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path

from abreast.recipes import CausalLM, TextData
from abreast.testing import run_ranks

NOTES = Path(__file__).parent.parent / "examples/data/notes-train.jsonl"
SIZES, ROUNDS = (3_000, 30_000, 300_000), 3


def prepare(path):
    task = CausalLM("distilbert/distilgpt2")
    task.tokenizer("Loaded before the clock starts.")
    started = time.perf_counter()
    TextData(task, path, cache_dir="tokens").prepare_data()
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure(rows, notes):
    generator = random.Random(0)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps({"text": f"{n}. {generator.choice(notes)}"}) + "\n" for n in range(rows))
        file.flush()
        return run_ranks(prepare, 1, file.name, timeout=900)[0]


if __name__ == "__main__":
    notes = [json.loads(line)["text"] for line in NOTES.read_text().splitlines()]
    rounds = [[measure(rows, notes) for rows in SIZES] for _ in range(ROUNDS)]
    for rows, results in zip(SIZES, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*results, strict=True)
        spread = f"{min(seconds):.2f}–{max(seconds):.2f}"
        print(f"| {rows:,} | {statistics.median(seconds):.2f} s ({spread}) | {max(megabytes):.0f} MB |")
