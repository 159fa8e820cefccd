"""Errors of torch's, with advice on what to change."""

import torch

from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.errors import AbreastError, TrainingError, inexact
from abreast.parallel.layout import is_sharded

# What torch says of a shard, of another pipeline stage's weight, and of one that ZeRO has put away.
_OF_SHARDED_WEIGHTS = ("mixed torch.Tensor and DTensor", "meta tensor", "device meta", "got [0] but expected shape")


class OutOfMemoryError(TrainingError, torch.OutOfMemoryError):
    """Also torch's own kind, so that code which catches that goes on working."""


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU and on Apple's GPUs, torch raises a plain RuntimeError.
    plain = type(error) is RuntimeError and any(w in str(error) for w in ("can't allocate memory", "out of memory"))
    return (plain or isinstance(error, torch.OutOfMemoryError | MemoryError)) and not isinstance(error, TrainingError)


def explain_out_of_memory(
    error: BaseException, strategy: str, comm: Communicator, settings: Settings
) -> OutOfMemoryError:
    remedies = ["a smaller batch_size in the loader (with global_batch_size set, the result stays the same)"]
    if not settings.activation_checkpointing:
        remedies.append("activation_checkpointing=True")
    if settings.precision in ("32-true", "64-true"):
        remedies.append("precision='bf16-mixed'")
    if strategy in ("fsdp", "hsdp"):
        remedies.append("more devices, or FSDPStrategy(cpu_offload=True)")
    else:
        remedies.append("strategy='fsdp' on several devices, with the model built in configure_model")
    detail = str(error).partition("\n")[0]
    return OutOfMemoryError(
        f"Rank {comm.topology.rank} ran out of memory on {comm.device}. Try {'; or '.join(remedies)}. "
        f"`abreast plan` estimates what each strategy needs. ({detail or type(error).__name__})"
    )


def explain_nondeterministic(error: BaseException, settings: Settings) -> AbreastError | None:
    operator, found, _ = str(error).partition(" does not have a deterministic implementation")
    if not (settings.exact and found and type(error) is RuntimeError):
        return None
    return inexact(operator, "torch has no deterministic kernel for it on this device", "Replace that operator")


def explain_sharded_weights(error: BaseException, strategy: str, module: torch.nn.Module) -> TrainingError | None:
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, AbreastError)
    if not (is_torchs and any(words in str(error) for words in _OF_SHARDED_WEIGHTS) and is_sharded(module)):
        return None
    detail = str(error).partition("\n")[0]
    return TrainingError(
        f"A weight seems to be used outside its own layer's or block's forward, where under {strategy} this rank has "
        "only a part of it, or none. Move that code there. For a penalty on self.parameters(), use the "
        f"optimizer's weight_decay, or strategy='ddp_sharded'. ({detail})"
    )
