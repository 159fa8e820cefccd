"""What the fine-tuning tasks share: the model, LoRA, the optimizer and its schedule."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from abreast._compat.huggingface import supports
from abreast.engine.precision import computing_dtype
from abreast.errors import ConfigurationError, inform, listed, require_choice, require_count, warn
from abreast.parallel.blocks import size_of
from abreast.parallel.zero3 import shape_of
from abreast.recipes import lora, pretrained, quantised
from abreast.recipes.batching import IGNORED
from abreast.recipes.cache_key import ingredients_of
from abreast.recipes.columns import Form, Row
from abreast.recipes.export import export_model
from abreast.recipes.token_store import Example
from abreast.session.checkpointing.base_weights import BaseWeights, base_of
from abreast.trainer.module import Module
from abreast.utils.randomness import CPU
from abreast.utils.text import read_text

_LONGEST_BY_DEFAULT = 4096


class Task(Module):
    """The base class of the fine-tuning Modules. `self.net` is the transformers model, from `configure_model` on.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        lr: AdamW's highest learning rate. By default 5e-5, and 2e-4 with LoRA.
        warmup: The share of all steps in which the rate rises, or from 1 on their number.
        schedule: How the rate changes after the warm-up.
        weight_decay: AdamW's weight decay for matrices. Biases and norms have none.
        label_smoothing: In training only. val_loss is always the plain cross-entropy.
        freeze_embeddings: Leave the embeddings of tokens and positions, and a head tied to them, as they are.
        lora_rank: Train LoRA adapters of this rank, and not the model's own weights.
        lora_alpha: LoRA's scale. By default, twice the rank.
        lora_dropout: The dropout on the adapters' inputs.
        lora_targets: The names of the layers to adapt. By default, every linear layer but the head.
        device_map: Spread the model over devices in one process, as `from_pretrained` does.
        offload_folder: The folder for the layers that device_map puts on "disk".
        hub_kernels: Let transformers download kernels from the hub and run them. It may pick others for
            validation than for training, and the run then needs the hub.
        chat_template: For causal-lm: a file with a Jinja template, in place of the model's own. It is exported too.
        quantise: With LoRA, hold the frozen linear layers in 4 bits (QLoRA). It needs bitsandbytes.
        frozen_dtype: With LoRA, "base" keeps the frozen weights, and so the activations, in the base model's dtype.
        save_base_weights: With LoRA, put the frozen weights in each checkpoint, which otherwise needs the base model.
    """

    # The name of transformers' class that loads it, and peft's name for the task.
    auto_class: ClassVar[str]
    peft_task: ClassVar[str]
    forms: ClassVar[Sequence[Form]]
    can_pack: ClassVar[bool] = False
    net: Any

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        lr: float | None = None,
        warmup: float = 0.05,
        schedule: Literal["linear", "cosine", "constant"] = "linear",
        weight_decay: float = 0.01,
        label_smoothing: float = 0.0,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        device_map: str | dict[str, str | int] | None = None,
        offload_folder: str | None = None,
        hub_kernels: bool = False,
        chat_template: str | None = None,
        quantise: Literal["nf4", "fp4"] | None = None,
        frozen_dtype: Literal["trained", "base"] = "trained",
        save_base_weights: bool = False,
    ) -> None:
        super().__init__()
        pretrained.require_libraries()
        require_choice("schedule", schedule, ("linear", "cosine", "constant"))
        require_count("lora_rank", lora_rank)
        for name, value, limit in (
            *(("lr", lr, math.inf), ("warmup", warmup, math.inf), ("weight_decay", weight_decay, math.inf)),
            *(("label_smoothing", label_smoothing, 1), ("lora_dropout", lora_dropout, 1)),
        ):
            if value is not None and not 0 <= value < limit:
                raise ConfigurationError(f"{name} must be at least 0 and below {limit}, not {value!r}.")
        if lora_rank is None and (lora_alpha is not None or lora_dropout or lora_targets):
            raise ConfigurationError("The other lora options need lora_rank, such as 8.")
        require_choice("frozen_dtype", frozen_dtype, ("trained", "base"))
        if quantise is not None:
            require_choice("quantise", quantise, quantised.TYPES)
        if lora_rank is None and (quantise or frozen_dtype == "base" or save_base_weights):
            raise ConfigurationError("quantise, frozen_dtype and save_base_weights need lora_rank, such as 8.")
        if offload_folder is not None and device_map is None:
            raise ConfigurationError("offload_folder is for a device_map. Give one, or leave it out.")
        if chat_template is not None and not self.can_pack:
            raise ConfigurationError(f"{type(self).__name__} reads no chats. Leave chat_template out.")
        self.chat_template = None if chat_template is None else read_text(chat_template, "the chat template")
        self.model_name = os.path.expanduser(model)
        self.lr = lr if lr is not None else 2e-4 if lora_rank else 5e-5
        self.warmup, self.schedule, self.weight_decay = warmup, schedule, weight_decay
        self.label_smoothing, self.freeze_embeddings = label_smoothing, freeze_embeddings
        self.lora_rank, self.lora_dropout, self.lora_targets = lora_rank, lora_dropout, lora_targets
        self.lora_alpha = lora_alpha or 2 * (lora_rank or 0)
        self.hub_kernels = hub_kernels
        self.quantise, self.frozen_dtype, self.save_base_weights = quantise, frozen_dtype, save_base_weights
        self._placement = {} if device_map is None else {"device_map": device_map, "offload_folder": offload_folder}
        # Tells the Trainer, before there is a model, that it is not to be replicated.
        self.model_parallel = device_map is not None
        # The model that `map_model` loaded. The list keeps it from being registered as a submodule yet.
        self._mapped: list[Any] = []
        self._base_dtype: torch.dtype | None = None

    def encode(self, rows: list[Row], max_length: int) -> Iterable[tuple[Example | None, int]]:
        """For each row its tokens, or None to drop it, and how many were cut off, or only whether any were."""
        raise NotImplementedError

    def loss(self, batch: dict[str, Tensor], smoothing: float) -> Tensor:
        """The mean over what `batch_weight` counts."""
        raise NotImplementedError

    def learn_data(self, roles: list[str], labels: list[str]) -> None:
        """Called with the roles of the training data's columns, before it is tokenised and the model is built."""

    def require_packing(self) -> None:
        """Raise unless the model keeps packed rows apart. It must have been loaded."""

    def describe_limit(self, max_length: int) -> str:
        return f"{max_length} tokens"

    def score(self, predictions: Sequence[Any], rows: Sequence[Row]) -> dict[str, float]:
        """The metrics that need all of `predict_step`'s outputs."""
        return {}

    def encoding_stamp(self) -> list[Any]:
        """All that `encode` depends on, so that stored tokens are made again when it changes."""
        files = sorted(Path(self.model_name).glob("*")) if os.path.isdir(self.model_name) else []
        of_model = self.model_name, [(file.name, file.stat().st_mtime_ns) for file in files]
        return [type(self).__qualname__, list(ingredients_of(self, "encode")), *of_model]

    @cached_property
    def config(self) -> Any:
        import transformers

        files = os.listdir(self.model_name) if os.path.isdir(self.model_name) else []
        if "adapter_config.json" in files and "config.json" not in files:
            raise ConfigurationError(
                f"{self.model_name} holds a LoRA adapter, and no model. Name one that was exported with it merged in."
            )
        config = pretrained.load("configuration", transformers.AutoConfig.from_pretrained, self.model_name)
        if not supports(getattr(transformers, self.auto_class), config) or not self.suits(config):
            is_pair = getattr(config, "is_encoder_decoder", False)
            other = "seq2seq" if is_pair else "causal-lm" if self.peft_task == "SEQ_CLS" else "classification"
            raise ConfigurationError(
                f"{self.model_name} is a {config.model_type} model, which {type(self).__name__} cannot train. Choose "
                f"another model, or another task, such as {other}."
            )
        return config

    def suits(self, config: Any) -> bool:
        return True

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = pretrained.load("tokenizer", AutoTokenizer.from_pretrained, self.model_name, config=self.config)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ConfigurationError(f"{self.model_name} has no tokenizer. Save one there, with save_pretrained.")
        return tokenizer

    @property
    def pad_id(self) -> int:
        ids = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return int(next(each for each in ids if each is not None))

    def length_limit(self, asked: int | None) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or math.inf
        if asked is not None and asked > positions:
            raise ConfigurationError(f"max_length is {asked}, and {self.model_name} has {positions} positions.")
        return asked or int(min(positions, self.tokenizer.model_max_length, _LONGEST_BY_DEFAULT))

    def map_model(self) -> None:
        """Load the model ahead of `configure_model`, where sharding needs all ranks to create weights in one order."""
        if not hasattr(self, "net") and not self._mapped and self.trainer is not None:
            with self.trainer.one_rank_first(on_each_node=True):
                self._mapped = [self.load_model()]

    def configure_model(self) -> None:
        if hasattr(self, "net"):
            return
        if self.lora_rank and self.device_mesh is not None and self.device_mesh["tensor"].size() > 1:
            raise ConfigurationError("Tensor parallelism cannot cut LoRA's layers. Use strategy='fsdp'.")
        net = self._mapped.pop() if self._mapped else self.load_model()
        if not self._placement:
            pretrained.take_over_weights(net, keep_frozen_dtype=self.frozen_dtype == "base")
        if self._is_4_bit:
            quantised.compute_in(net, self._computing_dtype or net.get_input_embeddings().weight.dtype)
        trainable = sum(shape_of(p).numel() for p in net.parameters() if p.requires_grad)
        # A byte holds two 4-bit values.
        total = size_of(net) + sum(weight.numel() for weight in {each.weight for each in quantised.layers_in(net)})
        inform(f"abreast: {self.model_name}: training {trainable:,} of {total:,} parameters.")
        self.net = net.train()

    def load_model(self) -> Any:
        """The pretrained model, with its adapters. Unless it is placed, its weights are only mapped from its files."""
        options: dict[str, Any] = {"config": self.config, "hub_kernels": self.hub_kernels}
        if self._is_4_bit:
            options |= self._options_for_4_bits()
        if self._placement:
            options |= self._placement | {"dtype": "auto" if self.frozen_dtype == "base" else torch.float32}
        declared = self.config.dtype
        net, fresh = pretrained.load_model(self.auto_class, self.model_name, **options)
        # Unless it is placed, it has the dtype of its files.
        self._base_dtype = declared if self._placement else net.dtype
        if fresh:
            inform(f"abreast: not in {self.model_name}, and so newly initialised: {listed(fresh, 4)}.")
        for layer in net.modules() if self.freeze_embeddings else ():
            if isinstance(layer, nn.Embedding):
                layer.requires_grad_(False)
        if self.lora_rank:
            net = self._with_adapters(net, fresh)
        if offloaded := [p.requires_grad_(False) for p in net.parameters() if p.is_meta and p.requires_grad]:
            inform(f"abreast: {len(offloaded)} weight(s) are offloaded by device_map, and so are not trained.")
        return net

    @property
    def _is_4_bit(self) -> bool:
        return self.quantise is not None or quantised.is_saved_in_4_bits(self.config)

    @property
    def _computing_dtype(self) -> torch.dtype | None:
        return None if self.trainer is None else computing_dtype(self.trainer.run_config.settings.precision)

    def _options_for_4_bits(self) -> dict[str, Any]:
        if not self.lora_rank:
            raise ConfigurationError(f"{self.model_name} has 4-bit weights, which cannot be trained. Set lora_rank.")
        if self._computing_dtype == torch.float64:
            raise ConfigurationError("4-bit layers cannot compute in float64. Use precision='32-true'.")
        if self.quantise is not None and getattr(self.config, "quantization_config", None) is not None:
            raise ConfigurationError(f"{self.model_name} is quantised already. Leave quantise out.")
        session = None if self.trainer is None else self.trainer.current_session
        device = CPU if session is None else session.comm.device
        return quantised.loading_options(self.auto_class, self.config, self.quantise, device)

    def _with_adapters(self, net: Any, fresh: list[str]) -> Any:
        if self.frozen_dtype == "base" and net.dtype == torch.float16 and self._computing_dtype is None:
            raise ConfigurationError(
                f"{self.model_name} is in float16, where gradients underflow unless the loss is scaled. With "
                "frozen_dtype='base', use precision='16-mixed' or 'bf16-mixed'."
            )
        new = {parameter for name, parameter in net.named_parameters(remove_duplicate=False) if name in fresh}
        settings = {"r": self.lora_rank, "lora_alpha": self.lora_alpha, "lora_dropout": self.lora_dropout}
        fully_trained, dtype = sorted({name.rpartition(".")[0] for name in fresh}), net.dtype
        net = lora.with_adapters(net, self.lora_targets, fully_trained, task_type=self.peft_task, **settings)
        if self.frozen_dtype == "base" and self._computing_dtype is None:
            lora.cast_around_trained_layers(net, dtype)
        if not self.save_base_weights:
            source = pretrained.source_of(self.model_name) | {"class": self.auto_class, "quantise": self.quantise}
            checksums = pretrained.frozen_checksums(net, new, self._computing_dtype)
            BaseWeights(source, {f"net.{name}": each for name, each in checksums.items()}).attach_to(self)
        return net

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(batch, self.label_smoothing)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch, 0.0), prog_bar=True)

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        fused = self.device.type in ("cpu", "cuda") or None
        optimizer = torch.optim.AdamW([group for group in groups if group["params"]], lr=self.lr, fused=fused)
        total = None if self.trainer is None else self.trainer.estimated_stepping_batches
        rising = math.ceil(self.warmup if self.warmup >= 1 else self.warmup * (total or 0))
        share = partial(share_of_rate, rising=rising, total=total, schedule=self.schedule)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: share(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def export(self, folder: str | os.PathLike[str], *, adapter: bool = False, base_dtype: bool = False) -> None:
        """Call on all ranks. Writes the full model and its tokenizer, for `from_pretrained`.

        Args:
            folder: Replaced once the new one is complete.
            adapter: With LoRA, write the adapter alone, and not the model with the adapter merged in.
            base_dtype: Write the weights in the base model's dtype, such as bfloat16, and not as they were trained.
        """
        if adapter and not self.lora_rank:
            raise ConfigurationError("There is no adapter to export without lora_rank.")
        if self.trainer is None:
            raise ConfigurationError("There is no model to export before a Trainer has run this Module.")
        if base_of(self).source.get("name") == os.path.abspath(folder):
            warn(f"The export replaces the base model in {folder}, so this run's checkpoints will no longer load.")
        state = self.trainer.full_state_dict()
        weights = {name.removeprefix("net."): value for name, value in state.items() if name.startswith("net.")}
        del state
        dtype = self._base_dtype if base_dtype or (self.frozen_dtype == "base" and not adapter) else None
        with self.trainer.communicator("export") as comm:
            comm.on_first_rank(lambda: export_model(self, weights, Path(folder), adapter=adapter, dtype=dtype))


def share_of_rate(step: int, *, rising: int, total: int | None, schedule: str) -> float:
    """The schedule's factor for the learning rate. It is above 0 at the first step and at the last."""
    if step < rising:
        return (step + 1) / (rising + 1)
    if schedule == "constant" or total is None:
        return 1.0
    left = max(0, total - step) / max(1, total - rising)
    return left if schedule == "linear" else (1 - math.cos(math.pi * left)) / 2


def token_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    targets = targets.flatten().to(logits.device)
    return nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED, label_smoothing=smoothing)
