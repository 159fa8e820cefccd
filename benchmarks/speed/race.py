"""One rank of a job in which the contenders take turns. Rank 0 writes their step times and final losses."""

import gc
import json
import statistics
import sys
from pathlib import Path

import torch
from contenders import FIELDS, RANK, RANKS, REFERENCES, join, run
from turns import Turns
from work import WORK


def race(work, field, rounds):
    join(field)
    contenders = list(FIELDS[field].items())
    *batches, held_out = work.batches(work.steps * RANKS + 1)
    batches = work.dataset(batches)
    held_out = held_out if work.device == "cpu" else {name: value[:1] for name, value in held_out.items()}
    seconds, losses = {name: [] for name, _ in contenders}, {"untrained": work.model().loss(**held_out).item()}
    reference = REFERENCES.get(field) if work.device == "cpu" else None
    reference_seconds = []
    for number in range(rounds):
        # Each round starts with another one, so that none always follows the same.
        turn = number % len(contenders)
        for name, train in contenders[turn:] + contenders[:turn]:
            model = work.model()
            if reference is not None:
                model.turns = Turns(reference(work.model(), batches, work.device), work.warm_steps, work.turn)
            gc.collect()
            torch.set_num_threads(1)
            weights = run(train, model, batches, work.device)
            assert len(model.times) == work.steps, (name, len(model.times))
            seconds[name].append(model.seconds_per_step() if reference is None else model.turns.ratio())
            reference_seconds += [] if reference is None else model.turns.reference_seconds
            if RANK == 0 and not number:
                (scored := work.model()).load_state_dict(weights or {n: v.cpu() for n, v in model.state_dict().items()})
                losses[name] = scored.loss(**held_out).item()
    unit = statistics.median(reference_seconds or [1.0])
    return {
        "seconds": {name: [unit * each for each in rounds] for name, rounds in seconds.items()},
        "to_reference": reference and seconds,
        "losses": losses,
        "at_peak": seconds_at_peak(work.model(), batches[0]["inputs"], work.device),
    }


def seconds_at_peak(model, inputs, device):
    """What a step would take at the GPU's full rate: 6 operations for each weight and token, and attention."""
    if device != "cuda":
        return None
    from abreast.callbacks.throughput import peak_of

    attention = 12 * len(model.blocks) * model.positions.numel()
    flops = (6 * sum(parameter.numel() for parameter in model.parameters()) + attention) * inputs.numel()
    return (peak := peak_of(torch.device(device), "bf16-mixed")) and flops / peak


if __name__ == "__main__":
    name, field, rounds = sys.argv[1:]
    result = race(WORK[name], field, int(rounds))
    if RANK == 0:
        Path("result.json").write_text(json.dumps(result))
