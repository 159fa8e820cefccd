"""Translation and summaries with an encoder and a decoder."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from abreast.errors import ConfigurationError, require_count, warn
from abreast.recipes.batching import IGNORED
from abreast.recipes.columns import Row
from abreast.recipes.task import Task, token_loss
from abreast.recipes.token_store import Example

_TARGETS = ("target", "tgt", "output", "summary", "highlights", "abstract", "translation", "completion", "answer")
_ROUGE = ("rouge1", "rouge2", "rougeL")


class Seq2Seq(Task):
    """Fine-tunes an encoder-decoder model such as T5 or BART, as for translation or summaries.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        prefix: Put before each source, as T5 expects: "translate English to German: ".
        max_target_length: The most tokens of a target, and of a prediction.
        num_beams: The number of beams for predictions. 1 is greedy search.
        **kwargs: The other arguments of `Task`.

    Examples:
        A tiny model in a folder takes the place of a name on the hub.

        >>> from transformers import ByT5Tokenizer, T5Config, T5ForConditionalGeneration
        >>> config = T5Config(vocab_size=384, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
        >>> T5ForConditionalGeneration(config).save_pretrained("tiny")
        >>> _ = ByT5Tokenizer().save_pretrained("tiny")
        >>> with open("rows.csv", "w") as file:
        ...     print("source,target", "cat,Katze", "dog,Hund", sep="\\n", file=file)
        >>> task = abreast.recipes.Seq2Seq("tiny", prefix="translate English to German: ")
        >>> data = abreast.recipes.TextData(task, "rows.csv", "rows.csv", cache_dir="tokens")
        >>> trainer = abreast.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(task, data)
        >>> "val_loss" in trainer.callback_metrics
        True
    """

    auto_class, peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    forms = (
        {"prompt": ("instruction",), "context": ("input", "context"), "target": (*_TARGETS, "response")},
        {
            "source": ("source", "src", "input", "text", "article", "document", "dialogue", "prompt", "question"),
            "target": (*_TARGETS, "response"),
        },
    )

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        prefix: str = "",
        max_target_length: int = 256,
        num_beams: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        require_count("max_target_length", max_target_length, 2)
        require_count("num_beams", num_beams)
        self.prefix, self.max_target_length, self.num_beams = prefix, max_target_length, num_beams

    def configure_model(self) -> None:
        if self.device_mesh is not None and self.device_mesh["pipeline"].size() > 1:
            raise ConfigurationError("A pipeline cannot generate text, as seq2seq must. Use strategy='fsdp'.")
        super().configure_model()

    def encoding_stamp(self) -> list[Any]:
        return [*super().encoding_stamp(), self.prefix, self.max_target_length]

    def encode(self, rows: list[Row], max_length: int) -> Iterator[tuple[Example | None, int]]:
        sources = self.tokenizer([self.prefix + row["source"] for row in rows], verbose=False)["input_ids"]
        targets = self.tokenizer(text_target=[row["target"] for row in rows], verbose=False)["input_ids"]
        for source, target in zip(sources, targets, strict=True):
            example = {"input_ids": self._cut(source, max_length), "labels": self._cut(target, self._longest_target)}
            yield example, len(source) + len(target) - sum(map(len, example.values()))

    def describe_limit(self, max_length: int) -> str:
        return f"{max_length} tokens of source or {self._longest_target} of target"

    @property
    def _longest_target(self) -> int:
        return min(self.max_target_length, getattr(self.config, "max_position_embeddings", None) or 1 << 30)

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        """The mark at the end stays, as it does when a tokenizer truncates."""
        ending = tokens[-1:] if tokens[-1] in self.tokenizer.all_special_ids else []
        return tokens if len(tokens) <= length else tokens[: length - len(ending)] + ending

    def batch_weight(self, batch: dict[str, Tensor]) -> Tensor:
        return (batch["labels"] != IGNORED).sum()

    def loss(self, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        labels = batch["labels"]
        if hasattr(self.net, "prepare_decoder_input_ids_from_labels"):
            shifted = self.net.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
            shifted = shifted.masked_fill(shifted == IGNORED, self.pad_id)
        logits = self.net(**_inputs_of(batch), decoder_input_ids=shifted, use_cache=False).logits
        return token_loss(logits, labels, smoothing)

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int) -> list[str]:
        search = {"num_beams": self.num_beams, "max_length": self._longest_target, "do_sample": False}
        tokens = self.net.generate(**_inputs_of(batch), **search)
        return [text.strip() for text in self.tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    def score(self, predictions: Sequence[str], rows: Sequence[Row]) -> dict[str, float]:
        """From 0 to 100: sacreBLEU's corpus BLEU, and the mean F-measures of `rouge_score`, with stemming."""
        import sacrebleu
        from rouge_score import rouge_scorer, tokenizers

        targets = [row["target"] for row in rows]
        # Left to choose its tokenizer, it would log that it has, and set up the root logger to do so.
        words = tokenizers.DefaultTokenizer(use_stemmer=True)
        scorer = rouge_scorer.RougeScorer(_ROUGE, tokenizer=words)
        if unread := sum(not words.tokenize(target) for target in targets):
            warn(
                f"ROUGE reads only a to z and digits, and {unread} of the {len(targets)} targets have none, so they "
                "count as 0. Override score for another script."
            )
        scores = [scorer.score(target, prediction) for target, prediction in zip(targets, predictions, strict=True)]
        return {
            "val_bleu": sacrebleu.corpus_bleu(list(predictions), [targets], force=True).score,
            **{f"val_{name}": 100 * sum(each[name].fmeasure for each in scores) / len(scores) for name in _ROUGE},
        }


def _inputs_of(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: batch[name] for name in ("input_ids", "attention_mask")}
