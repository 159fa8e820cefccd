"""A row as the model will see it."""

import itertools
from typing import Any

from abreast.recipes.batching import IGNORED
from abreast.recipes.files.records import Place
from abreast.recipes.rows import Row
from abreast.recipes.token_store import Example

LEGEND = "Tokens between [[ and ]] get a loss."


def describe(place: Place, row: Row, examples: list[Example], tokenizer: Any) -> str:
    """A long text has several examples, and a row that is dropped has none."""
    parts = [] if examples else [f"--- {place}: dropped, with nothing left to predict"]
    for example in examples:
        tokens, labels = example["input_ids"], example.get("labels", ())
        if "label" in example:
            text, count = f"{_decoded(tokens, tokenizer)}\n=> [[{row['label']}]]", "its label gets"
        elif "target" in row:
            text, count = (
                f"{_decoded(tokens, tokenizer)}\n=> [[{_decoded(labels, tokenizer)}]]",
                f"{len(labels)} more get",
            )
        else:
            # Nothing predicts the first token.
            marks = [False, *(label != IGNORED for label in labels[1:])]
            text, count = _marked(tokens, marks, tokenizer), f"{sum(marks)} get"
        parts.append(f"--- {place}: {len(tokens)} tokens, and {count} a loss\n{text}")
    # A file's control characters must not reach the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in "\n".join(parts))


def _marked(tokens: Any, marks: list[bool], tokenizer: Any) -> str:
    runs = itertools.groupby(zip(tokens, marks, strict=True), key=lambda pair: pair[1])
    texts = ((_decoded([token for token, _ in run], tokenizer), has_loss) for has_loss, run in runs)
    return "".join(f"[[{text}]]" if has_loss else text for text, has_loss in texts)


def _decoded(tokens: Any, tokenizer: Any) -> str:
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
