"""The state of ZeRO's optimizers, and what DeepSpeed leaves on torch's objects. Importing this does not import it.

`zero` is the optimizer of a DeepSpeed engine. Stages 1 and 2 have one class for it, and stage 3 another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from abreast._compat import Patch, Wrap

_ATTRIBUTE_PREFIXES = ("ds_", "_ds_", "_z3_", "_hp_", "_zero_", "_external_params")
_ATTRIBUTES = {
    *("_dp_group", "_index_in_param_group", "param_idx_in_group", "grad_accum", "is_external_param", "nvme_swapper"),
    *("item", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "_original_parameters"),
}
_PATCHED_METHODS = ("__new__", "__init__", "__init_subclass__", "apply", "_apply")


def is_deepspeed_attribute(name: str, value: object) -> bool:
    """Whether DeepSpeed has set this attribute of a layer or a parameter."""
    is_its_function = callable(value) and str(getattr(value, "__module__", "")).startswith("deepspeed.")
    return name.startswith(_ATTRIBUTE_PREFIXES) or name in _ATTRIBUTES or is_its_function


def remove_gradient_hooks(zero: Any) -> None:
    for hook in [*zero._grad_acc_hooks, *getattr(zero, "_leaf_module_hooks", ())]:
        hook.remove()


def wrap_bucket_reduction(wrap: Wrap, zero: Any, stage: int, around: Callable[..., None]) -> None:
    """Wrap the method that sends a bucket of gradients."""
    name = f"_{type(zero).__name__}__reduce_and_partition_ipg_grads" if stage == 3 else "reduce_ipg_grads"
    wrap(zero, name, around)


def master_partition(zero: Any, parameter: Tensor) -> Tensor:
    """At stage 3: this rank's float32 weights, with their padding."""
    partition: Tensor = zero._get_fp32_opt_state_partition(parameter, True)[0]
    return partition


def gradient_partition(zero: Any, parameter: Tensor) -> Tensor:
    """At stage 3: this rank's part of the reduced gradient, with its padding."""
    partition: Tensor = zero._get_fp32_grad_state_partition(parameter, True)[0]
    return partition


def master_fragment(zero: Any, parameter: Any) -> tuple[int, Tensor]:
    """At stages 1 and 2: where this rank's float32 weights start in the flattened parameter, and their values."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return 0, zero.single_partition_of_fp32_groups[0].detach()[:0]
    return mapping.lp_fragment_address.start, mapping.hp_fragment.detach()


def gradient_fragment(parameter: Any) -> Tensor:
    """At stages 1 and 2: the reduced gradient of a `master_fragment` that is not empty."""
    gradient: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    return gradient.detach().view(-1)


def patch_runtime(patch: Patch, group: Any, *, is_alone: bool) -> None:
    """Make DeepSpeed use `group` for all ranks, and let the ranks run different layers."""
    # Its shared-memory collectives serve only inference, and take two minutes to compile.
    patch(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    coordinator = import_module("deepspeed.runtime.zero.partitioned_param_coordinator")
    patch(coordinator, "assert_ints_same_as_other_ranks", lambda _: None)
    patch(import_module("deepspeed.utils.groups"), "_WORLD_GROUP", group)
    if is_alone:
        # The process group ends with the call, so DeepSpeed's handle on it must too.
        patch(import_module("deepspeed.comm.comm"), "cdb", None)


def make_zero_init(on_built: Callable[[nn.Module, Callable[[nn.Module], None]], None], **options: Any) -> Any:
    """A `zero.Init` that calls `on_built(module, partition)` after each constructor, instead of partitioning."""
    from deepspeed import zero

    class Init(zero.Init):  # type: ignore[misc]
        def _post_init_method(self, module: nn.Module) -> None:
            on_built(module, super()._post_init_method)

    return Init(**options)


@contextmanager
def classes_restored() -> Iterator[None]:
    """`zero.Init` patches every Module class and `Tensor`, and does not fully undo that."""
    before = {cls: dict(vars(cls)) for cls in (Tensor, *_module_classes())}
    try:
        yield
    finally:
        for cls in (Tensor, *_module_classes()):
            own = before.get(cls, {name: value for name, value in vars(cls).items() if not name.startswith("_old_")})
            for name in [
                name for name in vars(cls) if name.startswith(("_old_", "__old_")) or name in _PATCHED_METHODS
            ]:
                if name not in own:
                    delattr(cls, name)
                elif vars(cls)[name] is not own[name]:
                    setattr(cls, name, own[name])


def _module_classes() -> list[type]:
    classes: list[type] = [nn.Module]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return list(dict.fromkeys(classes))
