"""The DataModule for fine-tuning."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import DataLoader

from abreast.errors import ConfigurationError, inform, require_count
from abreast.recipes.batching import LengthGroupedSampler, Packs, pad
from abreast.recipes.columns import Columns
from abreast.recipes.files.sources import find_sources
from abreast.recipes.preparation import Survey, encoded, encoding_notices, tokenise, windows_of
from abreast.recipes.preview import LEGEND, describe
from abreast.recipes.task import Task
from abreast.recipes.token_store import TokenStore
from abreast.trainer.datamodule import DataModule

_SUMMARY = "summary.json"
# Increase this when a change makes the same files and settings give other tokens.
_VERSION = 2
# XLA compiles a graph for each shape.
_XLA_MULTIPLE = 64


class TextData(DataModule):
    """Reads, checks and tokenises files for a task, once for all ranks and all runs.

    Args:
        task: The Module that the data is for.
        train: A file, a folder of them, or the name of a data set on the hub.
        val: The same. By default 5 % of the training rows, and at most 1,000, are held out.
        batch_size: The rows that one device takes at a time.
        max_length: Longer texts are split, and other rows truncated. By default the model's limit, and at most 4,096.
        packing: Join whole training rows up to max_length, for causal-lm. batch_size then counts such packs.
        group_by_length: Shuffle so that a batch's rows are about as long, which saves padding.
        text_column: For causal-lm and classification. Columns that are not named are guessed.
        pair_column: The second text of a pair, for classification.
        label_column: For classification.
        prompt_column: For causal-lm.
        context_column: Follows the prompt after an empty line, as the input follows an instruction.
        completion_column: For causal-lm.
        messages_column: A chat, for causal-lm.
        system_column: A system message to open the chat with.
        source_column: For seq2seq. A field of a field is written as translation.en.
        target_column: For seq2seq.
        num_workers: Loader processes for each rank.
        cache_dir: Where the tokens are kept. By default, ~/.cache/abreast/tokens.
        encoding: That of the text files, such as cp1251. By default UTF-8, and any other is guessed.

    Examples:
        >>> from transformers import ByT5Tokenizer, GPT2Config
        >>> GPT2Config(vocab_size=384).save_pretrained("tiny")
        >>> _ = ByT5Tokenizer().save_pretrained("tiny")
        >>> with open("rows.csv", "w") as file:
        ...     print("id,story", "1,Once upon a time", "2,The end", sep="\\n", file=file)
        >>> task = abreast.recipes.CausalLM("tiny")
        >>> data = abreast.recipes.TextData(task, "rows.csv", "rows.csv", text_column="story", cache_dir="tokens")
        >>> data.prepare_data()  # The Trainer calls this.
        >>> next(iter(data.val_dataloader()))["input_ids"].shape
        torch.Size([2, 17])
    """

    def __init__(
        self,
        task: Task,
        train: str | os.PathLike[str],
        val: str | os.PathLike[str] | None = None,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        packing: bool = False,
        group_by_length: bool = False,
        text_column: str | None = None,
        pair_column: str | None = None,
        label_column: str | None = None,
        prompt_column: str | None = None,
        context_column: str | None = None,
        completion_column: str | None = None,
        messages_column: str | None = None,
        system_column: str | None = None,
        source_column: str | None = None,
        target_column: str | None = None,
        num_workers: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ConfigurationError(f"There is no encoding {encoding!r}. Name one such as cp1251 or gbk.") from None
        require_count("batch_size", batch_size)
        require_count("max_length", max_length, 2)
        require_count("num_workers", num_workers, 0)
        if packing and (group_by_length or not task.can_pack):
            cause = "all packs are about as long: leave out group_by_length" if task.can_pack else "it is for causal-lm"
            raise ConfigurationError(f"packing does not fit here, since {cause}.")
        columns = {
            "text": text_column,
            "pair": pair_column,
            "label": label_column,
            "messages": messages_column,
            "system": system_column,
            "prompt": prompt_column,
            "context": context_column,
            "completion": completion_column,
            "source": source_column,
            "target": target_column,
        }
        self.task = task
        self.batch_size, self.num_workers = batch_size, num_workers
        self.packing, self.group_by_length = packing, group_by_length
        self._columns = Columns(task.forms, {role: name for role, name in columns.items() if name is not None})
        self._given = os.fspath(train), None if val is None else os.fspath(val)
        self._max_length, self._encoding = max_length, encoding
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._cache = Path(cache_dir or cache_home / "abreast/tokens").absolute()
        self._notices: list[str] = []
        self._has_spoken = False

    def prepare_data(self) -> None:
        folder = self._folder
        if (folder / _SUMMARY).exists():
            return
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            # Several nodes may share the folder.
            with FileLock(folder.with_suffix(".lock")):
                if not (folder / _SUMMARY).exists():
                    self._fill(folder)
        except OSError as error:
            raise ConfigurationError(f"Cannot write the tokens to {folder}: {error.strerror or error}.") from None

    def setup(self, stage: str) -> None:
        self.task.learn_data(self.summary["roles"], self.summary["labels"])
        for notice in () if self._has_spoken else (*self._notices, *self.summary["notices"]):
            inform(f"abreast: {notice}")
        self._has_spoken = True
        self.task.map_model()
        if self.packing and stage == "fit" and self.task.trainer is not None:
            # Before the model is sharded.
            self.task.require_packing()

    def preview(self, count: int) -> str:
        """Check all training rows, and show the first as the model will see them, marking what gets a loss.

        Args:
            count: How many rows to show.
        """
        require_count("preview", count)
        task, survey = self.task, replace(self._survey, val=self._survey.val or self._survey.train)
        survey.take()
        task.learn_data(survey.roles, survey.labels)
        max_length = task.length_limit(self._max_length)
        rows = [("train", *each) for each in islice(self._columns.rows_of(survey.train, Counter()), count)]
        parts = [*self._notices, *encoding_notices(survey), *self._columns.choices, LEGEND]
        for (_, place, row), (example, _) in zip(
            rows, encoded(rows, partial(task.encode, max_length=max_length)), strict=True
        ):
            parts.append(
                describe(place, row, [] if example is None else windows_of(row, example, max_length), task.tokenizer)
            )
        return "\n".join(parts)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The counts of rows and tokens, the labels, and a digest of the tokens."""
        return dict(json.loads((self._folder / _SUMMARY).read_text(encoding="utf-8")))

    def validation_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the validation rows with their file and line, in the order in which they are predicted."""
        with (self._folder / "val.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)

    def train_dataloader(self) -> DataLoader[Any]:
        store = TokenStore(self._folder / "train")
        if self.group_by_length:
            return self._loader(store, sampler=LengthGroupedSampler(store.lengths(), self.batch_size))
        return self._loader(Packs(store, self.summary["max_length"]) if self.packing else store, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(TokenStore(self._folder / "val"))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.val_dataloader()

    def _loader(self, dataset: Any, **order: Any) -> DataLoader[Any]:
        accelerator = None if self.task.trainer is None else self.task.trainer.run_config.settings.accelerator
        multiple = _XLA_MULTIPLE if accelerator in ("xla", "tpu") else 1
        return DataLoader(
            dataset,
            self.batch_size,
            collate_fn=partial(pad, pad_id=self.task.pad_id, multiple=multiple),
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=accelerator == "cuda",
            **order,
        )

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self._columns, *find_sources(*self._given, self._notices, self._encoding))

    @cached_property
    def _folder(self) -> Path:
        sources = [source and source.stamp() for source in (self._survey.train, self._survey.val)]
        key = [_VERSION, sources, self._columns.named, self._max_length, self.task.encoding_stamp()]
        return self._cache / hashlib.blake2b(json.dumps(key).encode(), digest_size=8).hexdigest()

    def _fill(self, folder: Path) -> None:
        # Before the tokenizer is loaded, so that a broken row is reported at once.
        self._survey.take()
        self.task.learn_data(self._survey.roles, self._survey.labels)
        max_length = self.task.length_limit(self._max_length)
        shutil.rmtree(folder, ignore_errors=True)
        encode = partial(self.task.encode, max_length=max_length)
        summary = tokenise(self._survey, encode, folder, max_length, self.task.describe_limit(max_length))
        (folder / "unfinished").write_text(json.dumps(summary | {"max_length": max_length}), encoding="utf-8")
        (folder / "unfinished").replace(folder / _SUMMARY)
