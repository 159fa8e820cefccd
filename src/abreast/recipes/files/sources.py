"""What `train` and `val` may name: a file, a folder of them, or a data set on the hub."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from abreast._compat.huggingface import dataset_fingerprint
from abreast.errors import ConfigurationError, listed, suggestion
from abreast.recipes.files.json_rows import read_json
from abreast.recipes.files.lines import UTF_8, encoding_of, lines_of, opened
from abreast.recipes.files.records import IsHeader, Place, Records
from abreast.recipes.files.tables import read_table

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".text")
_SPLITS = {"train": "train(ing)?", "val": "val|valid|validation|dev|eval", "test": "test"}
_ROWS_AT_A_TIME = 256


@dataclass(frozen=True)
class Files:
    paths: tuple[str, ...]
    # None finds out each file's.
    encoding: str | None = None

    def stamp(self) -> Any:
        """Return a cache key that changes whenever the rows may have changed."""
        files = [(os.path.abspath(path), (stat := os.stat(path)).st_size, stat.st_mtime_ns) for path in self.paths]
        return files, self.encoding

    def records(self, is_header: IsHeader) -> Iterator[Records]:
        for path in self.paths:
            suffix = _suffix_of(path)
            if suffix in (".csv", ".tsv"):
                yield read_table(path, is_header, self.encoding)
            elif suffix == ".parquet":
                yield _read_parquet(path)
            else:
                yield (read_json if "json" in suffix else _read_text)(path, self.encoding)

    def guessed_encodings(self) -> dict[str, str]:
        """Those of the files that are not UTF-8."""
        texts = (path for path in self.paths if self.encoding is None and _suffix_of(path) != ".parquet")
        return {path: encoding for path in texts if (encoding := encoding_of(path)) != UTF_8}

    def __str__(self) -> str:
        return listed(self.paths, 2)


@dataclass(frozen=True)
class Split:
    """A split of a `datasets` data set, which that library memory-maps."""

    name: str
    dataset: Any

    def stamp(self) -> Any:
        return self.name, dataset_fingerprint(self.dataset)

    def records(self, is_header: IsHeader) -> Iterator[Records]:
        yield _read_batches(self.name, self.dataset.iter(_ROWS_AT_A_TIME), self.dataset.features)

    def guessed_encodings(self) -> dict[str, str]:
        return {}

    def __str__(self) -> str:
        return self.name


Source = Files | Split


def find_sources(
    train: str, val: str | None, notices: list[str], encoding: str | None = None
) -> tuple[Source, Source | None]:
    splits = _splits_in(train, notices)
    if "train" not in splits:
        raise ConfigurationError(f"{train} has no training data, only: {listed(splits)}.")
    training, validation = splits["train"], splits.get("val")
    if val is not None:
        given = _splits_in(val, notices)
        validation = given.get("val") or given.get("test") or given["train"]
    if isinstance(training, Files) and isinstance(validation, Files) and training != validation:
        held_out = set(map(os.path.realpath, validation.paths))
        training = Files(tuple(p for p in training.paths if os.path.realpath(p) not in held_out) or training.paths)
    if len(splits) > 1:
        notices.append(f"{train} holds several splits. Training on {training}.")
    if isinstance(training, Files):
        training = replace(training, encoding=encoding)
    return training, replace(validation, encoding=encoding) if isinstance(validation, Files) else validation


def _splits_in(name: str, notices: list[str]) -> dict[str, Source]:
    path = Path(name).expanduser()
    if path.is_file():
        if _suffix_of(name) not in _SUFFIXES:
            raise ConfigurationError(
                f"Cannot tell the format of {name}. Give it one of these endings: {listed(_SUFFIXES)}."
            )
        return {"train": Files((str(path),))}
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists() or not path.exists():
        return _data_set(name, path)
    inside = (file for file in sorted(path.rglob("*")) if file.is_file())
    files = [file for file in inside if not re.search(r"(^|/)(\.|~\$|__MACOSX)", str(file.relative_to(path)))]
    usable = [file for file in files if _suffix_of(file.name) in _SUFFIXES and not _is_paperwork(file)]
    if not usable:
        raise ConfigurationError(f"{name} holds no data file. Their endings are {listed(_SUFFIXES)}.")
    groups: dict[str | None, list[Path]] = {}
    for file in usable:
        groups.setdefault(_split_named(str(file.relative_to(path))), []).append(file)
    groups["train"] = sorted(groups.get("train", []) + groups.pop(None, []))
    if others := sorted(set(files) - set(usable)):
        notices.append(f"Not read, since they are no data files: {listed(others, 3)}.")
    return {str(split): Files(tuple(map(str, group))) for split, group in groups.items() if group}


def _is_paperwork(file: Path) -> bool:
    return file.stem.lower() in ("readme", "license", "licence", "dataset_info", "dataset_infos")


def _split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((split for split, pattern in _SPLITS.items() for word in words if re.fullmatch(pattern, word)), None)


def _suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def _data_set(name: str, path: Path) -> dict[str, Source]:
    on_the_hub = re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?", name)
    if not path.exists() and (_suffix_of(name) in _SUFFIXES or not on_the_hub):
        beside = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = suggestion(path.name, beside) if beside else ""
        raise ConfigurationError(f"There is no file {name}. {advice if advice.startswith('Did') else ''}".rstrip())
    import datasets

    try:
        loaded = datasets.load_dataset(*on_the_hub.groups()) if on_the_hub and not path.exists() else None
        loaded = datasets.load_from_disk(str(path)) if loaded is None else loaded
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigurationError(
            f"{name} is no file or folder here, and could not be loaded as a data set: {cause} A data set's "
            "configuration follows its name, as in nyu-mll/glue:sst2."
        ) from None
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {_split_named(split) or split: Split(f"{name} ({split})", part) for split, part in reversed(parts.items())}


def _read_text(path: str, encoding: str | None) -> Records:
    with opened(path, encoding) as file:
        for number, line in enumerate(lines_of(file, path), start=1):
            yield Place(path, number), {"text": line.removesuffix("\n")}


def _read_parquet(path: str) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            features = {}
            if b"huggingface" in (file.schema_arrow.metadata or {}):
                import datasets

                features = datasets.Features.from_arrow_schema(file.schema_arrow)
            batches = (batch.to_pydict() for batch in file.iter_batches(_ROWS_AT_A_TIME, use_threads=False))
            yield from _read_batches(path, batches, features)
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigurationError(f"Cannot read {path} as Parquet: {error}") from None


def _read_batches(name: str, batches: Iterator[dict[str, list[Any]]], features: dict[str, Any]) -> Records:
    # A class label is stored as a number, and its feature has the names.
    names = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "names")}
    rows = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    for number, row in enumerate(rows, start=1):
        row = {column: _without_padding(cell) if isinstance(cell, list) else cell for column, cell in row.items()}
        yield Place(name, number, "row"), row | {column: names[column].get(row[column]) for column in names}


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value
