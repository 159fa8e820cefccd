"""Small jobs for the Trainers of transformers and TRL, with no Abreast in them. Each takes the base model's folder."""

import datasets
import peft
import tokenizers
import torch
import transformers
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

datasets.disable_progress_bars()
WORDS = ["<pad>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# 9 rows make 5 batches, and so 3 updates in an epoch, of which the last is short.
USUAL = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 5,
    "learning_rate": 0.1,
    "optim": "sgd",
    "logging_steps": 2,
    "save_strategy": "no",
    "train_sampling_strategy": "sequential",
}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def save_base_model(folder):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def llama(base, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(base, **changes)


def text():
    return " " + " ".join(WORDS[i] for i in torch.randint(3, len(WORDS), (int(torch.randint(2, 9, ())),)))


def table(row):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return datasets.Dataset.from_list([row() for _ in range(9)])


def preferences():
    return table(lambda: {"prompt": text(), "chosen": text() + " ", "rejected": text() + " "})


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weight=outputs.logits.new_tensor([1, 3]))
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs | {"attention_mask": None}, num_items_in_batch)

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        return self.optimizer

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)


def accuracy(predicted):
    return {"accuracy": (predicted.predictions.argmax(1) == predicted.label_ids).mean()}


def subclass(base, **more):
    encode = tokenizer()
    rows = table(lambda: {**encode(text()), "label": int(torch.randint(2, ()))})
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return Weighted(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(**USUAL | EVALUATING | {"metric_for_best_model": "accuracy"} | more),
        transformers.DataCollatorWithPadding(encode),
        rows,
        rows,
        compute_metrics=accuracy,
        callbacks=[transformers.EarlyStoppingCallback(4)],
    )


def language_model(base, kind=transformers.Trainer, dropout=0.0, **more):
    encode = tokenizer()
    collator = transformers.DataCollatorForLanguageModeling(encode, mlm=False)
    arguments = transformers.TrainingArguments(**USUAL | {"warmup_steps": 2, "max_grad_norm": 0.5} | more)
    return kind(llama(base, attention_dropout=dropout), arguments, collator, table(lambda: dict(encode(text()))))


def with_adam(base, **more):
    return language_model(base, **{"optim": "adamw_torch", "adam_epsilon": 1e-4, "learning_rate": 0.01} | more)


def noisy(base, **more):
    return with_adam(base, dropout=0.2, train_sampling_strategy="random", **more)


def streamed(base, **more):
    trainer = language_model(base, **more)
    trainer.train_dataset = trainer.train_dataset.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)
    return trainer


def masked(base):
    trainer, encode = language_model(base), tokenizer()
    encode.mask_token = "<s>"
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(encode, mlm_probability=0.7, seed=3)
    return trainer


def seq2seq(base):
    encode = tokenizer()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes, dropout_rate=0.0))
    rows = table(lambda: {"input_ids": encode(text()).input_ids, "labels": encode(text()).input_ids})
    generating = {"eval_strategy": "epoch", "predict_with_generate": True, "generation_max_length": 5}
    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**USUAL | generating),
        transformers.DataCollatorForSeq2Seq(encode, model),
        rows,
        rows,
        compute_metrics=lambda made: {"tokens": int(made.predictions.sum()), "rows": len(made.predictions)},
    )


def sft(base):
    rows = table(lambda: {"prompt": text(), "completion": text() + " "})
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    config = SFTConfig(**USUAL, eval_strategy="epoch")
    return SFTTrainer(llama(base), config, None, rows, rows, processing_class=tokenizer(), peft_config=lora)


def dpo(base):
    config, rows = DPOConfig(**USUAL, eval_strategy="epoch"), preferences()
    return DPOTrainer(llama(base), args=config, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer())


def reward(base):
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SIZES, num_labels=1))
    return RewardTrainer(model, RewardConfig(**USUAL), train_dataset=preferences(), processing_class=tokenizer())


def length(completions, **_):
    return [float(len(each)) for each in completions]


def grpo(base, **more):
    config = GRPOConfig(**USUAL | {"num_generations": 2, "max_completion_length": 12} | more)
    return GRPOTrainer(llama(base), length, config, table(lambda: {"prompt": text()}), processing_class=tokenizer())


def grpo_at_each_step(base):
    return grpo(base, steps_per_generation=1, beta=0.1)


def grpo_with_a_long_buffer(base, **more):
    return grpo(base, steps_per_generation=4, **more)
