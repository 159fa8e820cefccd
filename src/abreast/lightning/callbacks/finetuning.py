"""Staged fine-tuning: layers that start frozen, and join the optimizer later."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from abreast._compat.modules import BatchNorm, child_table, parameter_table
from abreast.errors import ConfigurationError
from abreast.lightning.callbacks.base import Callback
from abreast.trainer import Trainer
from abreast.utils.optimizers import parameters_of

Layers = nn.Module | Iterable[Any]


class BaseFinetuning(Callback):
    """The base class of callbacks that freeze layers at first, and add them to the optimizer later.

    Override `freeze_before_training` and `finetune_function`.

    Examples:
        >>> class UnfreezeLater(L.callbacks.BaseFinetuning):
        ...     def freeze_before_training(self, pl_module):
        ...         self.freeze(pl_module.backbone)
        ...     def finetune_function(self, pl_module, epoch, optimizer):
        ...         if epoch == 1:
        ...             self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, lr=0.02)
        >>> trainer = L.Trainer(max_epochs=2, callbacks=[UnfreezeLater()], enable_progress_bar=False)
        >>> trainer.fit(LitRegression(), loader)
        >>> [group["lr"] for group in trainer.optimizers[0].param_groups]
        [0.1, 0.02]
    """

    _epoch_done = -1
    _module: Any = None

    def freeze_before_training(self, pl_module: Any) -> None:
        """Freeze the layers that are not to train at first. Called before `configure_optimizers`."""
        raise NotImplementedError

    def finetune_function(self, pl_module: Any, epoch: int, optimizer: Optimizer) -> None:
        """Unfreeze the layers whose time has come. Called for each optimizer at the start of each epoch."""
        raise NotImplementedError

    @staticmethod
    def flatten_modules(modules: Layers) -> list[nn.Module]:
        """Return the layers that have parameters of their own, or that have no submodules."""
        if not isinstance(modules, nn.Module):
            return [layer for part in modules for layer in BaseFinetuning.flatten_modules(part)]
        return [layer for layer in modules.modules() if parameter_table(layer) or not child_table(layer)]

    @staticmethod
    def filter_params(modules: Layers, train_bn: bool = True, requires_grad: bool = True) -> Iterator[nn.Parameter]:
        for layer in BaseFinetuning.flatten_modules(modules):
            if train_bn or not isinstance(layer, BatchNorm):
                yield from (p for p in layer.parameters(recurse=False) if p.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Layers) -> None:
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Layers, train_bn: bool = True) -> None:
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, train_bn and isinstance(layer, BatchNorm))

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Layers,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        layers, in_optimizer = BaseFinetuning.flatten_modules(modules), set(parameters_of(optimizer))
        for layer in layers:
            _set_trainable(layer, True)
        own = (p for layer in layers if train_bn or not isinstance(layer, BatchNorm) for p in layer.parameters(False))
        if new := [parameter for parameter in dict.fromkeys(own) if parameter not in in_optimizer]:
            rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else lr
            optimizer.add_param_group({"params": new, "lr": rate})

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._epoch_done, self._module = -1, pl_module
        self.freeze_before_training(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        # A run that resumes within an epoch gets that epoch's groups from its checkpoint.
        if trainer.current_epoch > self._epoch_done:
            self._epoch_done = trainer.current_epoch
            for optimizer in trainer.optimizers:
                self.finetune_function(pl_module, trainer.current_epoch, optimizer)

    def state_dict(self) -> dict[str, Any]:
        layers = () if self._module is None else self._module.named_modules()
        tracking = {name: layer.track_running_stats for name, layer in layers if isinstance(layer, BatchNorm)}
        return {"epoch_done": self._epoch_done, "tracking": tracking}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._epoch_done = state_dict.get("epoch_done", -1)
        for name, layer in self._module.named_modules():
            if isinstance(layer, BatchNorm):
                # Lightning's checkpoints do not record `track_running_stats`, so infer it.
                unfrozen = layer.track_running_stats or any(p.requires_grad for p in layer.parameters())
                layer.track_running_stats = state_dict.get("tracking", {}).get(name, unfrozen)


def _set_trainable(layer: nn.Module, trains: bool) -> None:
    if isinstance(layer, BatchNorm):
        layer.track_running_stats = trains
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad_(trains)


class BackboneFinetuning(BaseFinetuning):
    """Unfreezes `module.backbone` at an epoch, with a learning rate that then rises to the head's.

    Args:
        unfreeze_backbone_at_epoch: The first epoch in which the backbone trains.
        lambda_func: Gives the factor by which its rate grows in an epoch.
        backbone_initial_ratio_lr: Its first rate, as a fraction of the head's.
        backbone_initial_lr: Its first rate, in place of that fraction.
        should_align: Never let its rate exceed the head's.
        initial_denom_lr: Has no effect, since the first rate is always set by the arguments above.
        train_bn: Add its BatchNorm layers to the optimizer too.

    Examples:
        >>> finetuning = L.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1, backbone_initial_lr=0.02)
        >>> trainer = L.Trainer(max_epochs=3, callbacks=[finetuning], enable_progress_bar=False)
        >>> trainer.fit(LitRegression(), loader)
        >>> [group["lr"] for group in trainer.optimizers[0].param_groups]
        [0.1, 0.04]
    """

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = lambda _: 2.0,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        self.unfreeze_backbone_at_epoch, self.lambda_func = unfreeze_backbone_at_epoch, lambda_func
        self.backbone_initial_ratio_lr, self.backbone_initial_lr = backbone_initial_ratio_lr, backbone_initial_lr
        self.should_align, self.initial_denom_lr, self.train_bn = should_align, initial_denom_lr, train_bn
        self.previous_backbone_lr = 0.0

    def freeze_before_training(self, pl_module: Any) -> None:
        if not isinstance(getattr(pl_module, "backbone", None), nn.Module):
            raise ConfigurationError(f"BackboneFinetuning needs a layer named backbone in {type(pl_module).__name__}.")
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module: Any, epoch: int, optimizer: Optimizer) -> None:
        head = optimizer.param_groups[0]["lr"]
        if epoch == self.unfreeze_backbone_at_epoch:
            rate = (
                head * self.backbone_initial_ratio_lr if self.backbone_initial_lr is None else self.backbone_initial_lr
            )
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, rate, train_bn=self.train_bn)
            self.previous_backbone_lr = rate
        elif epoch > self.unfreeze_backbone_at_epoch:
            rate = self.lambda_func(epoch + 1) * self.previous_backbone_lr
            self.previous_backbone_lr = optimizer.param_groups[-1]["lr"] = (
                min(rate, head) if self.should_align else rate
            )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]
