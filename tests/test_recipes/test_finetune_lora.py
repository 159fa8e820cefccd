"""LoRA on a small machine: checkpoints without the base, 4-bit weights, and frozen weights in the base's dtype."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import bitsandbytes
import peft
import pytest
import torch
import transformers
import tuning
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import ROOT, assert_close, error_of, extended, trainer
from tuning import check_on_ranks, make_model, make_rows, save_rows

from abreast.callbacks import Callback
from abreast.checkpoint.format.checksum import checksum_of, combine, shard_checksum
from abreast.checkpoint.shards import LocalShards
from abreast.cli import main
from abreast.recipes import CausalLM, Classifier, TextData
from abreast.testing import run_ranks

ROWS = make_rows("causal-lm", 8, 0)
FIXTURE = ROOT / "tests/fixtures/checkpoint-v2"


def tuned(model, steps, root, resume=None, task=None, **options):
    """Each step takes all of ROWS, which must be in rows.jsonl beside the model."""
    task = CausalLM(model, **{"lora_rank": 2, "lr": 0.01, "warmup": 0, "schedule": "constant"} | (task or {}))
    job, rows = trainer(max_steps=steps, default_root_dir=root, global_batch_size=8, **options), Path(model).parent
    job.fit(task, TextData(task, *[rows / "rows.jsonl"] * 2, batch_size=2, cache_dir="tokens"), ckpt_path=resume)
    return job, task


def weights_after(*args, **options):
    job, _ = tuned(*args, **options)
    return job.full_state_dict()


def last_in(root):
    return max(Path(root).rglob("manifest.json")).parent


def manifest_in(root):
    return json.loads((last_in(root) / "manifest.json").read_text())


@pytest.fixture
def model(tmp_path):
    save_rows(tmp_path / "rows.jsonl", ROWS)
    return make_model(tmp_path, "llama")


def on_ranks(model, steps, root, task, strategy):
    return weights_after(model, steps, root, task=task, strategy=strategy)


@pytest.mark.parametrize("task", [{}, {"quantise": "nf4"}], ids=["plain", "4_bits"])
def test_a_checkpoint_holds_only_the_adapters_and_resumes_under_another_layout(tmp_path, model, task):
    run_ranks(on_ranks, 2, model, 2, tmp_path / "a", task, "fsdp")
    manifest = manifest_in("a")
    assert manifest["version"] == 2
    assert manifest["tensors"] and all("lora_" in key for key in manifest["tensors"] if key.startswith("model/"))
    assert_close(weights_after(model, 4, "a", "last", task), weights_after(model, 4, "b", None, task), 1e-5)


def test_a_changed_or_missing_base_is_refused_and_a_moved_one_is_not(model, capsys):
    expected = weights_after(model, 2, "whole")
    tuned(model, 1, "a")
    moved = shutil.move(model, "moved")
    assert "it cannot be loaded" in export_error(capsys)
    assert_close(weights_after(moved, 2, "b", last_in("a")), expected, 0)
    net = transformers.AutoModelForCausalLM.from_pretrained(moved)
    net.lm_head.weight.data[3, 0] += 1e-3
    shutil.copytree(moved, model)
    net.save_pretrained(model)
    assert "1 of them differ in this model: net.base_model.model.lm_head.weight" in error_of(
        tuned, model, 2, "c", last_in("a")
    )
    assert "no longer has the values of net.base_model.model.lm_head.weight" in export_error(capsys)


def export_error(capsys):
    with pytest.raises(SystemExit):
        main(["export", "a", "out"])
    return " ".join(capsys.readouterr().err.split())


def test_a_frozen_weight_that_the_run_has_changed_is_saved(model):
    class Edit(Callback):
        def on_update_end(self, trainer, module, *_):
            module.net.get_input_embeddings().weight.data[5, 0] += 1

    expected = weights_after(model, 2, "whole", callbacks=[Edit()])
    tuned(model, 1, "a", callbacks=[Edit()])
    assert [name for name in manifest_in("a")["model"] if "lora_" not in name] == [
        "net.base_model.model.model.embed_tokens.weight"
    ]
    assert_close(weights_after(model, 2, "a", "last", callbacks=[Edit()]), expected, 0)


def test_a_checkpoint_stays_small_and_loads_in_another_precision(model):
    tuned(model, 1, "a", precision="bf16-true")
    assert all("lora_" in name for name in manifest_in("a")["model"])
    assert tuned(model, 2, "a", "last")[0].global_step == 2


@pytest.mark.parametrize("task", [{}, {"quantise": "nf4"}, {"save_base_weights": True}], ids=str)
def test_export_gives_all_the_weights(model, task):
    expected = weights_after(model, 1, "a", task=task)
    assert manifest_in("a")["version"] == (1 if "save_base_weights" in task else 2)
    main(["export", "a", "out"])
    assert_close(load_file("out/model.safetensors"), {k: v.as_subclass(torch.Tensor) for k, v in expected.items()}, 0)


def test_the_version_2_fixture_resumes():
    """Written by `tuned("llama", 2, ...)` under FSDP on 2 ranks. It must open in every later release."""
    found = weights_after(FIXTURE / "llama", 4, "a", FIXTURE / "checkpoint")
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert_close({name: found[name] for name in expected}, {k: torch.tensor(v) for k, v in expected.items()}, 1e-5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_a_checksum_ignores_the_sharding_and_sees_any_change(shape, data):
    values = torch.randn(shape).bfloat16()
    flat = values.flatten()
    cuts = sorted({0, len(flat), *data.draw(st.lists(st.integers(0, len(flat)), max_size=3))})
    parts = [LocalShards.flat(shape, a, flat[a:b].float()) for a, b in pairwise(cuts)]
    before = checksum_of(values)
    assert combine(shard_checksum(shard) for part in parts for shard in part.shards) == before
    flat[: data.draw(st.integers(1, len(flat)))] *= -1
    assert checksum_of(values) != before


def plain_qlora_loss(model, start):
    """The loss after 3 steps of a plain loop with transformers, peft and bitsandbytes, from the adapter in `start`."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu")
    net = peft.PeftModel.from_pretrained(base, start, is_trainable=True).train()
    assert any(isinstance(layer, bitsandbytes.nn.Linear4bit) for layer in net.modules())
    tokenizer, trained = transformers.AutoTokenizer.from_pretrained(model), net.parameters()
    optimizer = torch.optim.AdamW([p for p in trained if p.requires_grad], lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        tuning.mean_loss("causal-lm", net, tokenizer, make_rows("causal-lm", 11, 0)).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    return tuning.mean_loss("causal-lm", net, tokenizer, make_rows("causal-lm", 7, 1)).item()


@pytest.mark.parametrize(("kind", "strategy"), [("gpt2", "ddp"), ("llama", "fsdp"), extended("gpt2", "ddp_sharded")])
def test_qlora_gives_a_plain_loops_loss_and_so_does_its_export(tmp_path, kind, strategy):
    check_qlora(tmp_path, kind, strategy)


def check_qlora(tmp_path, kind, strategy):
    flags = ["--lora_rank=2", "--quantise=nf4"]
    metrics = check_on_ranks(tmp_path, "causal-lm", strategy, kind=kind, more=flags)
    job = tuning.make_job(tmp_path, "causal-lm", kind)
    tuning.finetune(job, *flags, "--trainer.max_steps=0", "--export=adapter", "--out=adapter")
    assert metrics["val_loss"] == pytest.approx(plain_qlora_loss(tmp_path / kind, "adapter/model"), abs=2e-5)


def test_a_model_that_was_saved_in_4_bits_trains_as_one_quantised_on_loading(model):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    shutil.copytree(model, "packed")
    net = transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu")
    net.save_pretrained("packed")
    for name, options in ("packed", {}), (model, {"quantise": "nf4"}):
        tuned(name, 2, f"run-{bool(options)}", task=options)[1].export(f"out-{bool(options)}")
    assert_close(load_file("out-False/model.safetensors"), load_file("out-True/model.safetensors"), 0)
    assert "cannot be trained. Set lora_rank" in error_of(tuned, "packed", 1, "a", task={"lora_rank": None})


@pytest.mark.parametrize("quantise", [None, "nf4"])
def test_frozen_weights_stay_in_the_bases_dtype_and_a_new_head_does_not(tmp_path, quantise):
    model = make_model(tmp_path, "bert")
    transformers.AutoModel.from_pretrained(model).bfloat16().save_pretrained(model)
    rows, losses = save_rows("a.jsonl", make_rows("classification", 9, 0)), []
    for frozen_dtype in "trained", "base":
        task = Classifier(model, lora_rank=2, lr=0.01, frozen_dtype=frozen_dtype, quantise=quantise)
        job = trainer(max_steps=3)
        job.fit(task, TextData(task, rows, rows, cache_dir="c"))
        losses.append(job.callback_metrics["val_loss"])
    kinds = {(p.requires_grad, p.dtype) for p in task.parameters() if p.is_floating_point()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert losses[1] == pytest.approx(losses[0], abs=0.01)
    task.export("out")
    assert {value.dtype for value in load_file("out/model.safetensors").values()} == {torch.bfloat16}


def test_options_that_cannot_work_are_refused(model):
    assert "need lora_rank" in error_of(CausalLM, model, quantise="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(model).half().save_pretrained(model)
    assert "use precision='16-mixed'" in error_of(tuned, model, 1, "a", task={"frozen_dtype": "base"})
