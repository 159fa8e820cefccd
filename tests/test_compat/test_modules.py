"""The meaning of the private APIs for modules, the compiler, and the libraries that build on modules."""

from contextlib import closing
from functools import partial

import pytest
import torch
import torchmetrics
from torch import nn

from abreast._compat import autograd, dispatch, dynamo, huggingface, modules
from abreast._compat import torchmetrics as metrics
from abreast.utils.patching import Patches


def test_the_tables_are_what_attributes_and_state_dicts_are_read_from():
    layer, weight, buffer = nn.Module(), nn.Parameter(torch.ones(1)), torch.zeros(1)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    modules.parameter_table(layer)["weight"] = weight
    modules.buffer_table(layer)["count"] = buffer
    modules.child_table(layer)["inner"] = nn.Linear(1, 1, bias=False)
    assert layer.weight is weight and layer.count is buffer
    assert list(layer.state_dict()) == ["weight", "count", "inner.weight"]
    assert modules.non_persistent_buffers(layer) == {"cache"}
    modules.set_parameter_table(layer, {})
    modules.set_child_table(layer, {})
    assert list(layer.state_dict()) == ["count"]


@pytest.mark.parametrize(
    ("base", "members", "others"),
    [
        (modules.BatchNorm, [nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm], [nn.InstanceNorm1d]),
        (modules.NormBase, [nn.BatchNorm2d, nn.InstanceNorm2d], [nn.LayerNorm, nn.GroupNorm]),
        (modules.Convolution, [nn.Conv1d, nn.ConvTranspose3d], [nn.Linear]),
        (modules.Dropout, [nn.Dropout, nn.Dropout2d, nn.AlphaDropout], [nn.Identity]),
        (modules.Loss, [nn.MSELoss, nn.CrossEntropyLoss], [nn.Softmax]),
    ],
)
def test_the_base_classes_have_their_families(base, members, others):
    assert [kind for kind in members + others if issubclass(kind, base)] == members


def test_conversion_reaches_parameters_buffers_and_metric_states_and_keeps_the_parameters():
    model = nn.ModuleList([nn.BatchNorm1d(2), torchmetrics.SumMetric()])
    weight = model[0].weight
    modules.convert_tensors(model, lambda tensor: tensor + 1)
    assert model[0].weight is weight
    assert (weight[0].item(), model[0].running_mean[0].item(), model[1].sum_value.item()) == (2, 1, 1)


def test_attention_has_an_initializer_too():
    for layer, weight in (nn.Linear(4, 4), "weight"), (nn.MultiheadAttention(4, 1), "in_proj_weight"):
        nn.init.zeros_(layer.get_parameter(weight))
        modules.initializer_of(layer)()
        assert layer.get_parameter(weight).all()
    assert modules.initializer_of(nn.Identity()) is None


def test_a_compiled_module_gives_back_the_model_and_its_compiler():
    running = []

    def backend(graph, inputs):
        running.append(dynamo.is_compiler_running())
        return graph

    model = nn.Linear(1, 1)
    inner, compiler = modules.unwrap_compiled(compiled := torch.compile(model, backend=backend))
    assert inner is model and compiler is dynamo.compiler_of(compiled)
    assert (modules.unwrap_compiled(model), dynamo.compiler_of(model)) == ((model, None), None)
    compiler(lambda values: values.sin())(torch.ones(1))
    assert (running, dynamo.is_compiler_running()) == ([True], False)


def test_a_compiled_backward_pass_is_told_from_an_eager_one():
    answers = set()

    class Mode(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mul.Tensor:
                answers.add(autograd.is_in_compiled_backward())
            return func(*args, **(kwargs or {}))

    def double(values):
        return (values * 2).sum()

    for function, expected in (double, False), (torch.compile(double, backend="aot_eager"), True):
        loss = function(torch.ones(2, requires_grad=True))
        answers.clear()
        with Mode():
            loss.backward()
        assert answers == {expected}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"backend": "eager"}, False), ({"backend": "cudagraphs"}, True), ({"mode": "reduce-overhead"}, True)],
)
def test_cuda_graphs_show_in_a_compilers_settings(options, expected):
    assert dynamo.uses_cuda_graphs(partial(torch.compile, **options)) is expected


def test_a_metrics_count_cache_and_reductions():
    metric = torchmetrics.MeanSquaredError()
    metric.update(torch.ones(1), torch.zeros(1))
    assert metric.compute() == 1
    metric.sum_squared_error = torch.tensor([4.0])
    assert metric.compute() == 1
    metrics.clear_cached_result(metric)
    assert metric.compute() == 4
    metrics.set_update_count(metric, 7)
    assert metric.update_count == getattr(metric, metrics.UPDATE_COUNT) == 7
    reductions = metrics.reductions_of(metric)
    assert reductions.keys() == metric.metric_state.keys()
    assert reductions["total"](torch.tensor([2, 3])) == 5


def test_a_replaced_sync_counts_for_one_compute_only():
    metric = torchmetrics.SumMetric(distributed_available_fn=lambda: True)
    metric.update(1.0)
    with closing(Patches()) as patches:
        metrics.replace_sync(patches.wrap, metric, lambda: setattr(metric, "sum_value", metric.sum_value + 10))
        assert (metric.compute(), metric.sum_value) == (11, 1)


def test_transformers_plan_names_layers_by_pattern():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    plan = huggingface.tensor_parallel_plan(transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes)))
    assert (plan["layers.*.mlp.up_proj"], plan["layers.*.mlp.down_proj"]) == ("colwise", "rowwise")
    assert huggingface.tensor_parallel_plan(nn.Linear(1, 1)) == {}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    huggingface.replace_loss_function(setattr, model, lambda **_: torch.tensor(7.0))
    assert model(tokens := torch.ones(1, 2, dtype=torch.long), labels=tokens).loss == 7


def test_transformers_collects_a_layers_outputs_while_its_model_runs():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=8, num_hidden_layers=2, **sizes)
    model, counts = transformers.MixtralModel(config), []
    model.__class__ = type("Renamed", (type(model),), {})
    tokens = torch.ones(1, 2, dtype=torch.long)
    assert model(tokens, output_router_logits=True).router_logits is None
    huggingface.register_recordable_outputs(model)
    model.norm.register_forward_hook(lambda *_: counts.append(len(huggingface.collected_outputs()["router_logits"])))
    model(tokens, output_router_logits=True)
    assert (counts, huggingface.collected_outputs()) == ([2], {})


def test_an_offloaded_weight_is_found_by_its_name_in_the_layer():
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(2, 2))
    weight = model[0].weight.detach().clone()
    assert huggingface.offloaded_weights(model[0]) is None
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert model[0].weight.is_meta
    assert torch.equal(huggingface.offloaded_weights(model[0])["weight"], weight)


def test_a_metric_keeps_the_value_of_its_latest_call_and_not_of_an_update():
    metric = torchmetrics.SumMetric()
    metric.update(1.0)
    assert metrics.latest_batch_value(metric) is None
    metric(2.0)
    assert (metrics.latest_batch_value(metric), metric.compute()) == (2, 3)


def test_an_auto_class_knows_its_configs_and_a_model_is_built_from_one():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    assert huggingface.supports(transformers.AutoModelForCausalLM, config)
    assert not huggingface.supports(transformers.AutoModelForMaskedLM, config)
    model = huggingface.model_from_config(transformers.LlamaForCausalLM, config, dtype=torch.bfloat16)
    assert (type(model), model.dtype, len(model.model.layers)) == (transformers.LlamaForCausalLM, torch.bfloat16, 1)


def test_a_datasets_fingerprint_follows_its_rows():
    from datasets import Dataset

    first, same, other = (huggingface.dataset_fingerprint(Dataset.from_dict({"x": [x]})) for x in (1, 1, 2))
    assert first == same != other


def test_static_shapes_compile_each_shape_however_many_there_are():
    sizes = []

    def backend(graph, inputs):
        sizes.append([type(size) for size in inputs[-1].shape] if len(inputs) == 1 else "dynamic")
        return graph

    with dynamo.static_shapes():
        compiled = torch.compile(lambda values: values + 1, backend=backend)
        for size in range(2, 14):
            compiled(torch.ones(size))
    assert sizes == [[int]] * 12


def test_hooks_can_be_moved_outermost():
    layer, calls = nn.Identity(), []
    for name in "ab":
        layer.register_forward_pre_hook(hook := lambda *_, name=name: calls.append(name), prepend=True)
        layer.register_forward_hook(hook)
    modules.move_hooks_outermost(layer, lambda hook: hook.__kwdefaults__["name"] == "a")
    layer(0)
    assert calls == list("abba")
