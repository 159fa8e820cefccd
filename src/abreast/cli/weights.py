"""The weights that one command leaves for the next."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from abreast.core.errors import ConfigurationError, listed, warn
from abreast.core.module import Module


def save_weights(state: dict[str, Any], path: Path) -> None:
    others = [key for key, value in state.items() if not isinstance(value, Tensor)]
    if others:
        warn(f"A safetensors file holds only tensors, so {path.name} lacks: {listed(others)}.")
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()
    for key, value in state.items():
        if isinstance(value, Tensor):
            # The format refuses tied weights, so each name gets its own copy.
            tensors[key] = (value.clone() if id(value) in seen else value).contiguous()
            seen.add(id(value))
    unfinished = path.with_suffix(".partial")
    save_file(tensors, unfinished)
    unfinished.replace(path)


def require_readable(path: Path) -> None:
    try:
        with safe_open(path, "pt"):
            pass
    except (OSError, SafetensorError) as error:
        raise ConfigurationError(
            f"Cannot read weights from {path}: {error}. Give the weights.safetensors that `abreast fit` wrote."
        ) from None


def load_weights(module: Module, path: Path) -> None:
    """Load them once `configure_model` has built every layer, and before a strategy takes the module over."""
    configure = module.configure_model

    def configure_and_load() -> None:
        del vars(module)["configure_model"]
        configure()
        saved = load_file(path)
        others = {key: value for key, value in module.state_dict().items() if not isinstance(value, Tensor)}
        try:
            module.load_state_dict(others | saved)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[6:])
            raise ConfigurationError(f"{path} does not fit this model: {detail} Use that run's config.yaml.") from None

    vars(module)["configure_model"] = configure_and_load
