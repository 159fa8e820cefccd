"""Tiny random-weight models, small files, and scores that are worked out with transformers alone."""

import json
import random
from pathlib import Path

import sklearn.metrics
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors

from abreast import Trainer
from abreast.cli import main
from abreast.recipes import CausalLM, TextData, chunked_head
from abreast.testing import run_ranks
from abreast.utils.peak_memory import peak_memory, reset_peak_memory
from abreast.utils.randomness import CPU

WORDS = "the a cat dog bird sees hears likes big small red old house tree river NA 007".split()  # noqa: SIM905
AUTO = {
    "causal-lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classification": transformers.AutoModelForSequenceClassification,
}
MODELS = {"causal-lm": "gpt2", "seq2seq": "t5", "classification": "bert"}
SIZES = {"vocab_size": 300, "eos_token_id": 1, "bos_token_id": 1, "pad_token_id": 0}
CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0}
    | {"attn_pdrop": 0},
    "llama": {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0},
    "bart": {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "dropout": 0.0, "decoder_start_token_id": 1}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("ffn_dim", 32), ("attention_heads", 2))
    },
    "bert": {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def make_model(folder, kind, **sizes):
    """Saved as a pretrained one is: an encoder has no head for classes."""
    folder = Path(folder, kind)
    if folder.exists():
        return str(folder)
    inner = ByteLevelBPETokenizer()
    inner.train_from_iterator([" ".join(WORDS)] * 3, 300, 1, False, special_tokens=["<pad>", "</s>"])
    if kind in ("t5", "bart", "bert"):
        inner.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B:1 </s>:1", [("</s>", 1)])
    marks = {"eos_token": "</s>"} | ({} if kind in ("gpt2", "llama") else {"pad_token": "<pad>"})
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer, **marks).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | CONFIGS.get(kind, {}) | sizes)
    auto = {"bert": transformers.AutoModel, "t5": AUTO["seq2seq"], "bart": AUTO["seq2seq"]}.get(kind, AUTO["causal-lm"])
    auto.from_config(config).save_pretrained(folder)
    return str(folder)


def make_rows(task, count, seed):
    generator = random.Random(seed)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(1, 12))) for _ in range(count)]
    if task == "seq2seq":
        return [{"source": text, "target": " ".join(text.split()[::2])} for text in texts]
    labels = "NA", "007", "long"
    return [
        {"text": text} | ({"label": labels[n % 3]} if task == "classification" else {}) for n, text in enumerate(texts)
    ]


def save_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def make_job(folder, task, kind=None):
    """The command's arguments. Each step takes all 11 rows, so their order does not matter."""
    train, val = (
        save_rows(folder / f"{n}.jsonl", make_rows(task, *size)) for n, size in (("a", (11, 0)), ("b", (7, 1)))
    )
    files = "--model", make_model(folder, kind or MODELS[task]), "--train", train, "--val", val, "--out", folder / "out"
    pace = "--batch_size=2", "--trainer.global_batch_size=12", "--trainer.max_steps=3", "--trainer.accelerator=cpu"
    generation = ["--max_target_length=16"] if task == "seq2seq" else []
    return [task, *map(str, files), *pace, "--lr=0.01", "--warmup=0", "--schedule=constant", *generation]


def finetune(arguments, *more):
    main(["finetune", *arguments, *more])


def metrics_in(out):
    return json.loads(Path(out, "metrics.json").read_text())


def load(task, folder):
    return AUTO[task].from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


def mean_loss(task, model, tokenizer, rows, prefix=""):
    """One row at a time, with no padding, by the model's own loss."""
    total, count = 0, 0
    for row in rows:
        if task == "causal-lm":
            inputs = labels = [*tokenizer(row["text"])["input_ids"], tokenizer.eos_token_id]
            weight = len(inputs) - 1
        elif task == "seq2seq":
            inputs, labels = (tokenizer(text)["input_ids"] for text in (prefix + row["source"], row["target"]))
            weight = len(labels)
        else:
            inputs, labels, weight = tokenizer(row["text"])["input_ids"], model.config.label2id[row["label"]], 1
        total = total + weight * model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss
        count += weight
    return total / count


def plainly_tuned_loss(task, start, steps=3):
    model, tokenizer = load(task, start)
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == decays]} for decays in (True, False)]
    optimizer = torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        mean_loss(task, model, tokenizer, make_rows(task, 11, 0)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return mean_loss(task, model, tokenizer, make_rows(task, 7, 1)).item()


@torch.no_grad()
def generated(model, tokenizer, rows, length, prefix=""):
    inputs = (torch.tensor([tokenizer(prefix + row["source"])["input_ids"]]) for row in rows)
    outputs = (model.generate(each, num_beams=4, max_length=length)[0] for each in inputs)
    return [tokenizer.decode(output, skip_special_tokens=True).strip() for output in outputs]


def predictions_in(out):
    return [json.loads(line) for line in Path(out, "predictions.jsonl").read_text(encoding="utf-8").split("\n")[:-1]]


def tune_and_check(folder, task, strategy, more):
    """On each rank. The figures must be those of a plain loop, and those that the export gives."""
    arguments = json.loads((folder / "arguments.json").read_text())
    # So that these tiny batches have several chunks too.
    chunked_head.LOGITS_IN_A_CHUNK = 1
    # With no step, the export is where training starts, the new head included.
    brief = ["--max_target_length=2"] if task == "seq2seq" else []
    finetune(
        arguments, f"--trainer.strategy={strategy}", "--trainer.max_steps=0", f"--out={folder}/start", *more, *brief
    )
    finetune(arguments, f"--trainer.strategy={strategy}", *more)
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return None
    metrics, rows = metrics_in(folder / "out"), make_rows(task, 7, 1)
    model, tokenizer = load(task, folder / "out/model")
    figures = {"val_loss": [metrics["val_loss"], mean_loss(task, model, tokenizer, rows).item()]}
    if not any("lora" in flag for flag in more):
        figures["val_loss"].append(plainly_tuned_loss(task, folder / "start/model"))
    assert abs(metrics["val_loss"] - mean_loss(task, *load(task, folder / "start/model"), rows).item()) > 1e-3
    if task != "causal-lm":
        written = predictions_in(folder / "out")
        assert [row["line"] for row in written] == list(range(1, 8))
        predictions = [row["prediction"] for row in written]
    if task == "seq2seq":
        assert predictions == generated(model, tokenizer, rows, 16)
    elif task == "classification":
        assert model.config.id2label == {0: "007", 1: "NA", 2: "long"}
        logits = (model(torch.tensor([tokenizer(row["text"])["input_ids"]])).logits for row in rows)
        assert predictions == [model.config.id2label[int(each.argmax())] for each in logits]
        labels = [row["label"] for row in rows]
        figures["accuracy"] = [metrics["val_accuracy"], sklearn.metrics.accuracy_score(labels, predictions)]
        figures["f1"] = [metrics["val_f1"], sklearn.metrics.f1_score(labels, predictions, average="macro")]
    for name, values in figures.items():
        assert max(values) - min(values) < 2e-5, (name, values)
    return metrics


def check_on_ranks(folder, task, strategy, ranks=2, kind=None, more=()):
    (folder / "arguments.json").write_text(json.dumps(make_job(folder, task, kind)))
    return run_ranks(tune_and_check, ranks, folder, task, strategy, more, timeout=150)[0]


def memory_to_load(model, strategy):
    """On each rank: by how many bytes its peak grows while the model is loaded and divided."""

    class Measured(CausalLM):
        def load_model(self):
            reset_peak_memory(CPU)
            self.before = peak_memory(CPU)
            return super().load_model()

        def on_validation_start(self):
            self.growth = peak_memory(CPU) - self.before

    task = Measured(model)
    data = TextData(task, Path(model).parent / "a.jsonl", cache_dir="tokens")
    Trainer(accelerator="cpu", strategy=strategy, logger=False, enable_progress_bar=False).validate(task, data)
    return task.growth


def check_memory_to_load(folder, strategy):
    model = make_model(folder, "llama", hidden_size=1024, intermediate_size=2048, num_hidden_layers=16)
    save_rows(folder / "a.jsonl", make_rows("causal-lm", 11, 0))
    whole = Path(model, "model.safetensors").stat().st_size
    shares = [growth / whole for growth in run_ranks(memory_to_load, 4, model, strategy, timeout=200)]
    assert max(shares) < 0.6, shares
