"""Tokenised rows on disk: written once, and mapped into memory by every rank."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch.utils.data import Dataset

# A row's lists of numbers, such as "input_ids" and "labels".
Example = Mapping[str, Sequence[int]]


class StoreWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        folder.mkdir(parents=True)
        self._folder, self._stack = folder, stack
        self._files: dict[str, tuple[IO[bytes], IO[bytes]]] = {}
        self.digest = hashlib.blake2b(digest_size=8)

    def add(self, example: Example) -> None:
        for name, numbers in example.items():
            if name not in self._files:
                self._files[name] = self._open(f"{name}.i4"), self._open(f"{name}.i8")
                self._files[name][1].write(bytes(8))
            values, ends = self._files[name]
            values.write(content := np.asarray(numbers, "<i4").tobytes())
            ends.write((values.tell() // 4).to_bytes(8, "little"))
            self.digest.update(content)

    def _open(self, name: str) -> IO[bytes]:
        return self._stack.enter_context((self._folder / name).open("wb"))


class TokenStore(Dataset[Example]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _columns(self) -> dict[str, tuple[Any, Any]]:
        return {
            path.stem: (np.memmap(path, "<i4", "r"), np.memmap(path.with_suffix(".i8"), "<i8", "r"))
            for path in sorted(self._folder.glob("*.i4"))
        }

    def __getstate__(self) -> dict[str, Any]:
        # A loader's worker maps the files again, and is not sent their content.
        return {"_folder": self._folder}

    def __len__(self) -> int:
        return len(self._columns["input_ids"][1]) - 1

    def __getitem__(self, row: int) -> Example:
        return {name: values[ends[row] : ends[row + 1]].tolist() for name, (values, ends) in self._columns.items()}

    def lengths(self) -> Any:
        return np.diff(self._columns["input_ids"][1]).astype(np.int32)
