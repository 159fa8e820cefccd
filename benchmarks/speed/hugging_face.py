"""transformers' Trainer and TRL's SFTTrainer, set up to do the work that Abreast's defaults do."""

import datasets
import transformers
import trl


def trainer_of(library, net, tokenizer, rows, **options):
    """`rows` are lists of tokens. TRL's own defaults are bfloat16 and activation checkpointing, which cost time."""
    options |= {"use_cpu": True, "num_train_epochs": 1, "save_strategy": "no", "learning_rate": 5e-5}
    examples = [{"input_ids": row, "labels": row} for row in rows]
    if library == "transformers":
        settings = transformers.TrainingArguments("hugging-face", **options)
        return transformers.Trainer(net, settings, transformers.DataCollatorForSeq2Seq(tokenizer), examples)
    settings = trl.SFTConfig("hugging-face", bf16=False, gradient_checkpointing=False, max_length=None, **options)
    return trl.SFTTrainer(net, settings, train_dataset=datasets.Dataset.from_list(examples), processing_class=tokenizer)
