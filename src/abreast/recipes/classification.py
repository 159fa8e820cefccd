"""One label for each text, or for each pair of texts."""

from collections.abc import Iterator

from torch import Tensor

from abreast.errors import ConfigurationError
from abreast.recipes.columns import Row
from abreast.recipes.task import Task, token_loss
from abreast.recipes.token_store import Example

_LABELS = ("label", "labels", "class", "category", "sentiment", "intent", "topic", "target")
_PAIRS = {"sentence1": "sentence2", "text1": "text2", "question1": "question2", "premise": "hypothesis"}


class Classifier(Task):
    """Fine-tunes a model such as BERT to classify texts, with a head for the labels in the training data.

    It takes the arguments of `Task`.

    Examples:
        A tiny model in a folder takes the place of a name on the hub.

        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2Model
        >>> GPT2Model(GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1)).save_pretrained("tiny")
        >>> _ = ByT5Tokenizer().save_pretrained("tiny")
        >>> with open("rows.csv", "w") as file:
        ...     print("text,label", "A fine film,good", "A dull film,bad", sep="\\n", file=file)
        >>> task = abreast.recipes.Classifier("tiny")
        >>> data = abreast.recipes.TextData(task, "rows.csv", "rows.csv", cache_dir="tokens")
        >>> abreast.Trainer(max_epochs=1, enable_progress_bar=False).fit(task, data)
        >>> task.labels
        ['bad', 'good']
    """

    auto_class, peft_task = "AutoModelForSequenceClassification", "SEQ_CLS"
    forms = (
        {
            "text": ("text", "sentence", "review", "content", "document", "message", "input", "question", *_PAIRS),
            "pair": ("text_pair", *_PAIRS.values()),
            "label": _LABELS,
        },
    )
    labels: list[str] | None = None

    def learn_data(self, roles: list[str], labels: list[str]) -> None:
        if self.labels is not None:
            if unknown := set(labels) - set(self.labels):
                raise ConfigurationError(f"The model's labels are {self.labels}, and the data has {sorted(unknown)}.")
            return
        if len(labels) < 2:
            raise ConfigurationError(f"Every training row has the label {labels[0]!r}, so there is nothing to learn.")
        config = self.config
        # A head that has been trained for these labels keeps their order.
        known = [config.id2label[number] for number in range(config.num_labels)]
        self.labels = known if set(labels) <= set(known) else labels
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {label: number for number, label in enumerate(self.labels)}
        config.problem_type = "single_label_classification"
        # A decoder finds a text's last token by the padding that follows it.
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        config.pad_token_id = self.pad_id

    def encode(self, rows: list[Row], max_length: int) -> Iterator[tuple[Example | None, int]]:
        texts = [(row["text"], row["pair"]) if row.get("pair") else row["text"] for row in rows]
        untruncated = self.tokenizer(texts, return_attention_mask=False, verbose=False)
        for place, (row, text) in enumerate(zip(rows, texts, strict=True)):
            is_truncated = len(untruncated["input_ids"][place]) > max_length
            encoded = (
                self.tokenizer([text], return_attention_mask=False, truncation=True, max_length=max_length)
                if is_truncated
                else untruncated
            )
            example = {name: values[0 if is_truncated else place] for name, values in encoded.items()}
            yield (
                example | {"label": [self.config.label2id[row["label"]]]} if example["input_ids"] else None,
                len(untruncated["input_ids"][place]) - len(example["input_ids"]),
            )

    def configure_model(self) -> None:
        if hasattr(self, "net"):
            return
        from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

        super().configure_model()
        self.accuracy = MulticlassAccuracy(self.config.num_labels, average="micro")
        self.f1 = MulticlassF1Score(self.config.num_labels, average="macro")

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.net(**{name: value for name, value in batch.items() if name != "label"}).logits
        return logits

    def loss(self, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        return token_loss(self(batch), batch["label"], smoothing)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        logits, labels = self(batch), batch["label"][:, 0]
        self.log("val_loss", token_loss(logits, labels, 0.0))
        for name, metric in ("val_accuracy", self.accuracy), ("val_f1", self.f1):
            metric.update(logits.argmax(-1).to(metric.device), labels.to(metric.device))
            self.log(name, metric, prog_bar=True)

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int) -> list[str]:
        return [self.config.id2label[number] for number in self(batch).argmax(-1).tolist()]
