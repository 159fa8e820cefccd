"""Noticing that what a job was made from has changed."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from abreast.checkpoint.format import tree

_SAMPLED_BYTES = 1 << 16


def ingredients_of(owner: object, method: str) -> Iterator[Any]:
    """The code of a user's method and of the methods that it names, and the plain attributes that they name."""
    names, classes = [method], [kind for kind in type(owner).__mro__ if not _is_a_librarys(kind)]
    for name in names:
        codes = [vars(kind)[name].__code__ for kind in classes if inspect.isfunction(vars(kind).get(name))]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
            names += [each for each in dict.fromkeys(code.co_names) if each not in names]
            yield code.co_code.hex(), code.co_names, [e for e in code.co_consts if isinstance(e, str | int | float)]
        if name in vars(owner) and tree.storable(value := vars(owner)[name]):
            yield name, repr(sorted(value, key=repr) if isinstance(value, set) else value)


def _is_a_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("abreast", "torch", "builtins")


def weights_stamp(model: str) -> str:
    """Identify a model: by its name on the hub, or by a digest of samples of the weight files in its folder."""
    if not os.path.isdir(model):
        return model
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(path for ending in ("safetensors", "bin") for path in Path(model).glob(f"*.{ending}")):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()
