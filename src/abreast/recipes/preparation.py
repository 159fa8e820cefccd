"""From a user's files to tokens on disk, in two passes: one that checks every row, and one that tokenises."""

import hashlib
import heapq
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abreast.errors import ConfigurationError, listed, suggestion
from abreast.recipes.batching import IGNORED
from abreast.recipes.columns import Columns
from abreast.recipes.files.records import ROW_LIMIT, Place
from abreast.recipes.files.sources import Source
from abreast.recipes.rows import IS_INSTRUCTION, Row
from abreast.recipes.token_store import Example, StoreWriter

_MOST_HELD_OUT = 1000
_HELD_OUT_SHARE = 0.05
_MOST_LABELS = 10_000
_ROWS_AT_A_TIME = 500

# For each row its tokens, or None if it leaves nothing to predict, and how many were cut off, or whether any were.
Encoder = Callable[[list[Row]], Iterable[tuple[Example | None, int]]]


@dataclass
class Survey:
    """What has to be known of all the rows before any is tokenised."""

    columns: Columns
    train: Source
    val: Source | None
    roles: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    # With no validation data, the training rows whose hash is at most this are held out.
    cutoff: int = -1

    def take(self) -> None:
        count, roles, labels = 0, set[str](), set[str]()
        smallest: list[int] = []
        for place, row in self.columns.rows_of(self.train, Counter()):
            count += 1
            roles.update(role for role, value in row.items() if value and role != IS_INSTRUCTION)
            if "label" in row:
                labels.add(row["label"])
                if len(labels) > _MOST_LABELS:
                    raise place.error(f"there are more than {_MOST_LABELS:,} labels. Is label_column the right one?")
            if self.val is None:
                _keep_if_small(smallest, _hash_of(row))
        _require_rows(count, self.train)
        self.roles, self.labels = sorted(roles), sorted(labels, key=_naturally)
        if self.val is None:
            if len(smallest) < 2:
                raise ConfigurationError(f"{self.train} has too few different rows to hold some out. Give val as well.")
            wanted = min(max(1, round(count * _HELD_OUT_SHARE)), len(smallest) - 1, _MOST_HELD_OUT)
            self.cutoff = sorted(-each for each in smallest)[wanted - 1]
        else:
            count = 0
            for place, row in self.columns.rows_of(self.val, Counter()):
                count += 1
                if "label" in row and row["label"] not in labels:
                    advice = suggestion(row["label"], self.labels[:20])
                    raise place.error(f"no training row has the label {row['label']!r}. {advice}")
            _require_rows(count, self.val)

    def rows(self, counts: dict[str, Counter[str]]) -> Iterator[tuple[str, Place, Row]]:
        for place, row in self.columns.rows_of(self.train, counts["train"]):
            yield "val" if self.val is None and _hash_of(row) <= self.cutoff else "train", place, row
        if self.val is not None:
            for place, row in self.columns.rows_of(self.val, counts["val"]):
                yield "val", place, row


def _naturally(label: str) -> tuple[list[str], str]:
    """A natural sort key, in which 2 comes before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)], label


def _require_rows(count: int, source: Source) -> None:
    if not count:
        raise ConfigurationError(f"{source} has no rows, or only empty ones.")


def _hash_of(row: Row) -> int:
    """Hash only the input, so that duplicate rows land on the same side of the validation split."""
    answers = "label", "target", "completion", IS_INSTRUCTION
    key = json.dumps([value for role, value in row.items() if role not in answers])
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "big")


def _keep_if_small(heap: list[int], value: int) -> None:
    is_full = len(heap) > _MOST_HELD_OUT
    if (not is_full or -value > heap[0]) and -value not in heap:
        (heapq.heapreplace if is_full else heapq.heappush)(heap, -value)


def tokenise(survey: Survey, encode: Encoder, folder: Path, max_length: int, limit: str) -> dict[str, Any]:
    """Write the tokens to `folder`, and return their counts and the notices for the user."""
    counts: dict[str, Counter[str]] = {"train": Counter(), "val": Counter()}
    tokens = {split: Counter(with_loss=0, cut=0) for split in counts}
    firsts: dict[tuple[str, str], Place] = {}
    with ExitStack() as stack:
        writers = {split: StoreWriter(folder / split, stack) for split in counts}
        val_rows = stack.enter_context((folder / "val.jsonl").open("w", encoding="utf-8"))
        for batch in _batches(survey.rows(counts)):
            for (split, place, row), (example, cut) in zip(batch, encoded(batch, encode), strict=True):
                tokens[split]["cut"] += 0 if isinstance(cut, bool) else cut
                if example is None or cut:
                    fate = "dropped" if example is None else "truncated"
                    counts[split][fate] += 1
                    firsts.setdefault((split, fate), place)
                if example is not None:
                    counts[split].update(rows=1, tokens=len(example["input_ids"]))
                    tokens[split]["with_loss"] += _count_targets(row, example)
                    for window in windows_of(row, example, max_length):
                        writers[split].add(window)
                    if split == "val":
                        val_rows.write(json.dumps({"file": place.file, place.unit: place.number, **row}) + "\n")
    notices = [*encoding_notices(survey), *survey.columns.choices]
    for split, count in counts.items():
        name = "Training" if split == "train" else "Validation" if survey.val else "Validation (held out of training)"
        fates = {"truncated": f"truncated to {limit}", "dropped": "dropped, with nothing left to predict"}
        details = [f"{count[f]:,} {words} (the first: {firsts[split, f]})" for f, words in fates.items() if count[f]]
        details += [f"{count['empty']:,} dropped as empty"] if count["empty"] else []
        notices.append("; ".join([f"{name}: {count['rows']:,} rows, {count['tokens']:,} tokens", *details]) + ".")
        if not count["rows"]:
            raise ConfigurationError(f"{notices[-1]} Raise max_length, and check that the rows have answers.")
    if survey.labels:
        notices.append(f"{len(survey.labels)} labels: {listed(map(repr, survey.labels))}.")
        notices += _doubts_about(survey.labels)
    with_loss = "" if survey.labels else f"{tokens['train']['with_loss']:,} training tokens get a loss, and "
    notices.append(f"{with_loss}{tokens['train']['cut']:,} {'were' if with_loss else 'training tokens were'} cut off.")
    digest = writers["train"].digest.hexdigest() + writers["val"].digest.hexdigest()
    known = {"roles": survey.roles, "labels": survey.labels}
    return {"counts": counts, "tokens": tokens, "notices": notices, "digest": digest} | known


def encoding_notices(survey: Survey) -> list[str]:
    guessed = survey.train.guessed_encodings() | ({} if survey.val is None else survey.val.guessed_encodings())
    advice = "If that is wrong, name its encoding with --encoding."
    return [f"{path} is not UTF-8, and is read as {name}. {advice}" for path, name in guessed.items()]


def windows_of(row: Row, example: Example, length: int) -> list[Example]:
    """A long text in parts. Each begins with the last token of the one before, so that each is predicted once."""
    if "text" not in row or "labels" not in example or len(example["input_ids"]) <= length:
        return [example]
    starts = range(0, len(example["input_ids"]) - 1, length - 1)
    return [{name: values[start : start + length] for name, values in example.items()} for start in starts]


def _count_targets(row: Row, example: Example) -> int:
    # A causal model's labels stand beside its inputs, and nothing predicts the first.
    return sum(label != IGNORED for label in example.get("labels", ())["target" not in row :])


def _doubts_about(labels: list[str]) -> Iterator[str]:
    spellings: dict[str, list[str]] = {}
    for label in labels:
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        spellings.setdefault(re.sub(r"\.0*$", "", plain), []).append(label)
    if alike := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        yield f"These count as different labels: {listed(alike, 3)}. If they are one, spell them alike."
    if sum(bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label)) for label in labels) > len(labels) / 2:
        yield "The labels look like measurements. Each value is a class of its own: there is no regression."


def _batches(rows: Iterator[tuple[str, Place, Row]]) -> Iterator[list[tuple[str, Place, Row]]]:
    batch, size = [], 0
    for item in rows:
        batch.append(item)
        size += len(str(item[2]))
        if len(batch) == _ROWS_AT_A_TIME or size > ROW_LIMIT // 4:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encoded(batch: list[tuple[str, Place, Row]], encode: Encoder) -> list[tuple[Example | None, int]]:
    try:
        return list(encode([row for *_, row in batch]))
    except ConfigurationError as error:
        if len(batch) == 1:
            raise batch[0][1].error(str(error)) from None
    # Encode the rows one at a time, to find the row that fails.
    return [result for item in batch for result in encoded([item], encode)]
