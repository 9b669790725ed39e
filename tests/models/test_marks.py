import weakref

import pytest
import torch
import transformers as hf
from families import build, with_lora

import thinbit
from thinbit.models.marks import Watch, marks_of

CHANGES = {
    "quantize": lambda model, _: thinbit.quantize(model, "int8"),
    "dtype": lambda model, _: model.half(),
    "training": lambda model, _: model.train(),
    "hook": lambda model, _: model.lm_head.register_forward_pre_hook(print),
    "forward": lambda model, _: setattr(model.lm_head, "forward", torch.tanh),
    "module": lambda model, _: setattr(model.get_decoder().layers[1].mlp, "act_fn", torch.nn.SiLU()),
    "data": lambda model, _: setattr(model.lm_head.weight, "data", model.lm_head.weight.clone()),
    "setting": lambda model, _: setattr(model.get_decoder().norm, "variance_epsilon", 0.5),
    "config": lambda model, _: setattr(model.config, "sliding_window", 3),
    "rope": lambda model, _: model.config.rope_parameters.update(rope_type="dynamic"),
    "adapter": lambda model, _: model.base_model.disable_adapter_layers(),
    "scaling": lambda model, _: model.get_decoder().layers[0].mlp.up_proj.scale_layer(2),
    "class": lambda _, patch: patch.setattr(hf.models.mistral.modeling_mistral.MistralMLP, "forward", torch.tanh),
    "function": lambda _, patch: patch.setattr(hf.models.mistral.modeling_mistral, "apply_rotary_pos_emb", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_marks_change_with_the_model_but_not_with_a_call_or_its_values(change, monkeypatch):
    model = with_lora(build("mistral"))
    before = marks_of(model)
    model(torch.tensor([[1, 2]]))
    model.lm_head.weight.data.mul_(2)
    assert marks_of(model) == before
    CHANGES[change](model, monkeypatch)
    assert marks_of(model) != before


def test_marks_keep_no_weight_alive():
    model = build("mixtral")
    marks, weight = marks_of(model), weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    thinbit.quantize(model, "int8")
    assert marks and weight() is None


IN_A_BLOCK = {name: CHANGES[name] for name in ("quantize", "training", "config", "adapter", "class", "function")} | {
    "dtype": lambda model, _: model.get_decoder().layers[0].input_layernorm.half(),
    "scaling": CHANGES["scaling"],
    "hook": lambda model, _: model.get_decoder().layers[0].mlp.register_full_backward_hook(print),
    "forward": lambda model, _: setattr(model.get_decoder().layers[0].mlp, "forward", torch.tanh),
    "module": lambda model, _: setattr(model.get_decoder().layers[0], "mlp", torch.nn.SiLU()),
    "setting": lambda model, _: setattr(model.get_decoder().layers[0].self_attn, "scaling", 0.5),
    "parameter": lambda model, _: model.load_state_dict(model.state_dict(), assign=True),
    "merged": lambda model, _: model.merge_adapter(),
}


@pytest.mark.parametrize("change", IN_A_BLOCK)
def test_a_watch_sees_a_block_change_but_not_a_call_or_new_values(change, monkeypatch):
    model = with_lora(build("mistral")).eval()
    block = model.get_decoder().layers[0]
    watch = Watch(block, type(block), block.self_attn.config, list(block.parameters()))
    model(torch.tensor([[1, 2]]))
    block.input_layernorm.weight.data.mul_(2)
    assert watch.sees_no_change()
    IN_A_BLOCK[change](model, monkeypatch)
    assert not watch.sees_no_change()
