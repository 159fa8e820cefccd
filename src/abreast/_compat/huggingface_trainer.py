"""What the Trainers of transformers and TRL keep to themselves. Nothing here imports them."""

from typing import Any, TypeAlias

from abreast._compat.views import View, private

Trainer: TypeAlias = Any
TESTED_VERSIONS = {"transformers": "5.27", "trl": "1.20"}
# The methods of `transformers.Trainer` that the adapter wraps.
WRAPPED = {
    "loop": "_inner_training_loop",
    "prepare": "_prepare_for_training",
    "epoch": "_run_epoch",
    "finalize": "_finalize_training",
    "save_checkpoint": "_save_checkpoint",
    "save_model": "_save",
    "save_optimizer": "_save_optimizer_and_scheduler",
    "save_random_state": "_save_rng_state",
}
# Of `TrainingArguments`, and of Accelerate's `PartialState`.
SET_UP_DEVICES, CHOOSE_BACKEND = "_setup_devices", "_prepare_backend"
# Of TRL's trainers that generate: where a batch's completions are made, sampled and scored.
PREPARE_INPUTS, GENERATE, SCORE = "_prepare_inputs", "_generate_single_turn", "_calculate_rewards"


class TrainerInternals(View):
    """Of a Trainer that is training."""

    batch_size = private("_train_batch_size")
    has_made_scheduler = private("_created_lr_scheduler")
    loss_since_log = private("_tr_loss")
    loss_before_log = private("_total_loss_scalar")
    step_of_last_log = private("_globalstep_last_logged")
    log_evaluate_and_save = private("_maybe_log_save_evaluate")
    learning_rate = private("_get_learning_rate")
    count_tokens = private("_track_num_input_tokens")
    load_optimizer = private("_load_optimizer_and_scheduler")
    save_checkpoint = private("_save_checkpoint")
    output_folder = private("_get_output_dir")
    set_sync_gradients = private("accelerator.gradient_state._set_sync_gradients")
    add_active_loader = private("accelerator.gradient_state._add_dataloader")
    remove_active_loader = private("accelerator.gradient_state._remove_dataloader")


class ArgumentsInternals(View):
    gpu_count = private("_n_gpu")


class TRLInternals(View):
    """`token_count` is not in every trainer, and the last three are only in those that generate."""

    metrics = private("_metrics")
    token_count = private("_total_train_tokens")
    micro_step = private("_step")
    buffered_inputs = private("_buffered_inputs")
    prepare_inputs = private("_prepare_inputs")
