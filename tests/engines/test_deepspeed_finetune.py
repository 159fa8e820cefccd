"""Fine-tuning under ZeRO-3."""

import pytest
import tuning
from test_recipes.test_finetune_lora import check_qlora


@pytest.mark.parametrize(
    ("task", "more"), [*((task, []) for task in tuning.AUTO), ("causal-lm", ["--lora_rank=2", "--export=adapter"])]
)
def test_each_task_gives_a_plain_loops_figures_and_its_export_confirms_them(tmp_path, task, more):
    assert tuning.check_on_ranks(tmp_path, task, "deepspeed_stage_3", more=more)["steps"] == 3


def test_pretrained_weights_load_into_partitions_without_a_whole_copy(tmp_path):
    tuning.check_memory_to_load(tmp_path, "deepspeed_stage_3")


def test_qlora(tmp_path):
    check_qlora(tmp_path, "gpt2", "deepspeed_stage_3")
