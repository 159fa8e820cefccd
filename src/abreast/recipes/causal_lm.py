"""Next-token prediction on plain text, on completions, or on the answers of a chat."""

import inspect
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from abreast._compat.huggingface import supports
from abreast.errors import ConfigurationError
from abreast.recipes.batching import IGNORED
from abreast.recipes.chat import PLAIN_TEMPLATE, answers_in
from abreast.recipes.columns import Row
from abreast.recipes.task import Task, token_loss
from abreast.recipes.token_store import Example

_ANSWERS = ("completion", "response", "answer", "output", "target")


class CausalLM(Task):
    """Fine-tunes a model such as GPT-2 or Llama to predict the next token of texts, completions or chats.

    It takes the arguments of `Task`.

    Examples:
        A tiny model in a folder takes the place of a name on the hub.

        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
        >>> GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1)).save_pretrained("tiny")
        >>> _ = ByT5Tokenizer().save_pretrained("tiny")
        >>> with open("rows.csv", "w") as file:
        ...     print("prompt,completion", "2+2=,4", "3+3=,6", sep="\\n", file=file)
        >>> task = abreast.recipes.CausalLM("tiny", lr=1e-3)
        >>> data = abreast.recipes.TextData(task, "rows.csv", "rows.csv", cache_dir="tokens")
        >>> trainer = abreast.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(task, data)
        >>> "val_loss" in trainer.callback_metrics
        True
    """

    auto_class, peft_task, can_pack = "AutoModelForCausalLM", "CAUSAL_LM", True
    forms = (
        {"messages": ("messages", "conversations", "conversation"), "system": ("system", "system_prompt")},
        {"text": ("text",)},
        {"prompt": ("prompt", "instruction", "question"), "context": ("input", "context"), "completion": _ANSWERS},
        {"prompt": ("input", "source"), "completion": _ANSWERS},
        {"text": ("content", "sentence", "document", "body")},
    )

    def suits(self, config: Any) -> bool:
        from transformers import AutoModelForMaskedLM

        # An encoder such as BERT has a causal head too, but its attention would see the tokens that it is to predict.
        is_encoder = supports(AutoModelForMaskedLM, config) and not getattr(config, "is_decoder", False)
        return not is_encoder and not getattr(config, "is_encoder_decoder", False)

    def learn_data(self, roles: list[str], labels: list[str]) -> None:
        if "messages" in roles and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE

    def encode(self, rows: list[Row], max_length: int) -> Iterator[tuple[Example | None, bool]]:
        tokenizer, end = self.tokenizer, self.tokenizer.eos_token_id
        if end is None:
            raise ConfigurationError(f"the tokenizer of {self.model_name} has no end-of-text token.")
        openings = tokenizer([_opening_of(row) for row in rows], verbose=False)["input_ids"]
        for row, tokens in zip(rows, openings, strict=True):
            # Some tokenizers add the end-of-text token themselves.
            tokens = (
                tokens[:-1] if tokens[-1:] == [end] and not _opening_of(row).endswith(tokenizer.eos_token) else tokens
            )
            if "messages" in row:
                opening = [{"role": "system", "content": row["system"]}] if row.get("system") else []
                has_one = row["messages"][0]["role"] == "system"
                tokens, labels = self._encode_chat(row["messages"] if has_one else opening + row["messages"])
            elif "text" in row:
                tokens = labels = [*tokens, end]
            else:
                answer = [*tokenizer(row["completion"], add_special_tokens=False, verbose=False)["input_ids"], end]
                tokens, labels = tokens + answer, [IGNORED] * len(tokens) + answer
            example = {"input_ids": tokens[:max_length], "labels": labels[:max_length]}
            yield example if set(example["labels"][1:]) - {IGNORED} else None, len(tokens) > max_length

    def _encode_chat(self, messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
        text, answers = answers_in(self.tokenizer, messages)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise ConfigurationError("chats need a fast tokenizer, which can tell where each token stands.")
        labels = [
            token if any(max(start, end - 1) in answer for answer in answers) else IGNORED
            for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]
        return encoded["input_ids"], labels

    def batch_weight(self, batch: dict[str, Tensor]) -> Tensor:
        return (batch["labels"][:, 1:] != IGNORED).sum()

    def loss(self, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if "position_ids" in inputs:
            self._require_positions()
        targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        head = self.net.get_output_embeddings()
        if head is None or targets.device.type == "xla":
            return token_loss(self.net(**inputs, use_cache=False).logits, targets, smoothing)
        # The head is much of a small model's work, so run it only on the positions that have a target.
        wanted = (targets != IGNORED).nonzero(as_tuple=True)

        def select(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return arguments[0][tuple(index.to(arguments[0].device) for index in wanted)][None], *arguments[1:]

        with head.register_forward_pre_hook(select, prepend=True):
            logits = self.net(**inputs, use_cache=False).logits
        return token_loss(logits, targets if logits.shape[:2] == targets.shape else targets[wanted], smoothing)

    def _require_positions(self) -> None:
        net = self.net.get_base_model() if self.lora_rank else self.net
        if "position_ids" not in inspect.signature(type(net).forward).parameters:
            raise ConfigurationError(
                f"{os.path.basename(self.model_name)} takes no positions, so it cannot keep packed rows apart. Use "
                "group_by_length in place of packing."
            )


def _opening_of(row: Row) -> str:
    context = f"\n\n{row['context']}" if row.get("context") else ""
    return str(row.get("text") or row.get("prompt", "") + context)
