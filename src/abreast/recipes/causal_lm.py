"""Next-token prediction on plain text, on completions, or on the answers of a chat."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from abreast._compat.huggingface import supports
from abreast.errors import ConfigurationError
from abreast.recipes.batching import IGNORED, without_padding
from abreast.recipes.causal_tokens import OF_A_CHAT, CausalTokeniser
from abreast.recipes.chat import PLAIN_TEMPLATE
from abreast.recipes.chunked_head import loss_in_chunks
from abreast.recipes.probe import Traits, layer_classes_of, probe
from abreast.recipes.rows import TOKEN_MASKS, Row
from abreast.recipes.task import Task, token_loss
from abreast.recipes.token_store import Example

_ANSWERS = ("completion", "response", "answer", "output", "target")
_OF_A_CHAT = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_OF_AN_ANSWER = {"completion": _ANSWERS, "history": ("history",), **_OF_A_CHAT}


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
        {"input_ids": ("input_ids",), **{role: (role,) for role in ("labels", *TOKEN_MASKS)}},
        {"messages": ("messages", "conversations", "conversation"), **_OF_A_CHAT},
        {"text": ("text",)},
        {"prompt": ("prompt", "instruction", "question"), "context": ("input", "context"), **_OF_AN_ANSWER},
        {"prompt": ("input", "source", "query"), **_OF_AN_ANSWER},
        {"text": ("content", "sentence", "document", "body")},
    )
    _tokeniser: CausalTokeniser | None = None
    _traits: Traits | None = None

    def suits(self, config: Any) -> bool:
        from transformers import AutoModelForMaskedLM

        # An encoder such as BERT has a causal head too, but its attention would see the tokens that it is to predict.
        is_encoder = supports(AutoModelForMaskedLM, config) and not getattr(config, "is_decoder", False)
        return not is_encoder and not getattr(config, "is_encoder_decoder", False)

    def learn_data(self, roles: list[str], labels: list[str]) -> None:
        if self.chat_template is not None:
            self.tokenizer.chat_template = self.chat_template
        if not {"messages", *OF_A_CHAT}.isdisjoint(roles) and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE

    def encoding_stamp(self) -> list[Any]:
        return [*super().encoding_stamp(), self.chat_template]

    def encode(self, rows: list[Row], max_length: int) -> Iterator[tuple[Example | None, int]]:
        if self.tokenizer.eos_token_id is None:
            raise ConfigurationError(f"the tokenizer of {self.model_name} has no end-of-text token.")
        if self._tokeniser is None or self._tokeniser.chat.template != self.tokenizer.chat_template:
            self._tokeniser = CausalTokeniser(self.tokenizer, self.config.get_text_config().vocab_size)
        for row, (tokens, labels) in zip(rows, self._tokeniser.encode(rows), strict=True):
            # A plain text is kept whole, and is then split into windows.
            length = len(tokens) if "text" in row else max_length
            example = {"input_ids": tokens[:length], "labels": labels[:length]}
            yield example if set(example["labels"][1:]) - {IGNORED} else None, max(0, len(tokens) - length)

    def load_model(self) -> Any:
        net = super().load_model()
        self._traits = probe(net)
        return net

    def require_packing(self) -> None:
        self._traits = self._traits or probe(self.net if hasattr(self, "net") else self._mapped[0])
        if self._traits.why_rows_would_mix is not None:
            raise ConfigurationError(
                f"{os.path.basename(self.model_name)} {self._traits.why_rows_would_mix}, so it cannot keep packed "
                "rows apart. Use group_by_length in place of packing."
            )

    def batch_weight(self, batch: dict[str, Tensor]) -> Tensor:
        return (batch["labels"][:, 1:] != IGNORED).sum()

    def loss(self, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        if "position_ids" in batch:
            self.require_packing()
        config, traits = self.config.get_text_config(), self._traits_in_use
        # The balancing loss knows the padding only by the attention mask.
        if traits is not None and traits.why_rows_would_mix is None and not self._learns_to_balance:
            batch = without_padding(batch, config)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        if traits is not None and traits.has_chunkable_head:
            return self._with_balancing(*loss_in_chunks(self.net, inputs, targets, smoothing, config))
        outputs = self.net(**inputs, use_cache=False)
        return self._with_balancing(token_loss(outputs.logits, targets, smoothing), outputs)

    @cached_property
    def _traits_in_use(self) -> Traits | None:
        """None if a subclass has added other layers since the probe, or if each new shape would be compiled."""
        is_as_probed = self._traits is not None and self._traits.layer_classes == layer_classes_of(self.net)
        return self._traits if is_as_probed and self.device.type != "xla" else None

    @property
    def _learns_to_balance(self) -> bool:
        return self.training and getattr(self.config.get_text_config(), "output_router_logits", False)

    def _with_balancing(self, loss: Tensor, outputs: Any) -> Tensor:
        """A mixture of experts whose config asks for it also learns to spread its tokens over the experts."""
        if not self._learns_to_balance:
            return loss
        config = self.config.get_text_config()
        factor = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
        if not isinstance(balancing := getattr(outputs, "aux_loss", None), Tensor) or factor is None:
            # transformers would add none either.
            return loss
        return loss + factor * balancing.to(loss.device)  # type: ignore[no-any-return]
