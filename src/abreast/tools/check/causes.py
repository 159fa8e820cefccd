"""The likely cause of a difference, from what the probes in the runs have recorded."""

from collections.abc import Callable, Mapping
from typing import Any

from abreast.errors import listed

Seen = Mapping[str, Any]

_OF_THE_RANK = ("global_rank", "local_rank", "is_global_zero", "world_size", "data_rank", "get_rank", "get_world_size")
OF_THE_LOSS = {
    "weights": "a token loss without batch_weight: the loss is a mean over something other than what batch_weight "
    "counts. Define batch_weight(batch) to return the number of predicted tokens.",
    "sum": "the loss is a sum over the batch. Return the mean.",
    "mixed": "the loss mixes samples, as a contrastive one does, or has terms that are means over different things. "
    "Pass its inputs through self.across_batch, or keep the loader's batch size fixed.",
}
OF_THE_BATCHES = (
    "the dataset changes as it is read, or draws from a generator of its own, and each worker has its own copy of it. "
    "Draw from torch's, NumPy's or random's global generator, keep the epoch with set_epoch, or use num_workers=0."
)
OF_THE_SCRIPT = (
    "an unseeded choice in the script, which each rank runs for itself. Seed it, or share rank 0's value with "
    "trainer.broadcast(value)."
)


def between_layouts(seen: Seen, strategy: str, repeats: Callable[[], bool]) -> str:
    """`repeats` runs one process again, and says whether that gives the same."""
    if (cause := _randomness(seen, repeats)) is not None:
        return cause
    users = [f"{owner} uses {used}" for owner, names in seen["names"].items() for used in names if used in _OF_THE_RANK]
    if (norms := seen["batch_norms"] if strategy == "dp" else seen["synced_norms"]) and not users:
        return (
            f"BatchNorm ({listed(norms, 3)}): when it is synchronised, or under dp, the samples that it normalises "
            "together depend on the rank count. Use plain BatchNorm under ddp or fsdp, or keep the rank count."
        )
    if any("all_gather" in names for names in seen["names"].values()):
        return "all_gather: the loss sees all ranks' micro-batches. Use self.across_batch, or keep the rank count."
    if seen["has_dropout"] and strategy in ("dp", "tensor_parallel") and not users:
        return f"dropout, which draws other masks under {strategy}."
    if users:
        return (
            f"rank-dependent code: {listed(users, 3)}. Let nothing that reaches the loss or the weights depend on it."
        )
    if changed := _changed(seen["start"], seen["end"], "value", "collection"):
        return (
            f"state that steps change ({listed(changed, 3)}), of which each rank sees only its own micro-batches. "
            "Change it in on_update_end, or go by global_step."
        )
    return "rank-dependent code outside the Module's methods, or a kernel that is not deterministic."


def after_resuming(unbroken: Seen, resumed: Seen, repeats: Callable[[], bool]) -> str:
    lost = _changed(unbroken.get("middle", {}), resumed.get("middle", {}), "value", "collection")
    cause = _randomness(unbroken, repeats)
    if cause is not None and not (lost and repeats()):
        return cause
    where = f" ({listed(lost, 3)})" if lost else ", such as a global variable or that of an object in the Module"
    return f"state missing from the checkpoint{where}. Make it a buffer, or keep it with on_save_checkpoint."


def _randomness(seen: Seen, repeats: Callable[[], bool]) -> str | None:
    advice = "Draw from torch's, NumPy's or random's global generator, which is seeded for each micro-batch."
    if own := _changed(seen["start"], seen["end"], "generator"):
        return f"an unseeded generator: the run's seed does not reach {listed(own, 3)}. {advice}"
    return None if repeats() else f"an unseeded generator or the clock: even one process differs from itself. {advice}"


def _changed(before: Seen, after: Seen, *kinds: str) -> list[str]:
    return [name for kind in kinds for name, state in before.items() if state[0] == kind and after.get(name) != state]
