import pytest
import torch
import transformers as hf
from families import FAMILIES, build

import thinbit
from thinbit.models.decoder import UnsupportedError
from thinbit.models.families import is_block, is_language_model
from thinbit.models.reading import read_block, read_decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_description_holds_every_parameter_of_the_model(family):
    model = build(family)
    decoder = read_decoder(model)
    layers = [decoder.embedding, decoder.head, *(layer for block in decoder.blocks for layer in block.linears())]
    norms = [decoder.norm, *(norm for block in decoder.blocks for norm in block.norms())]
    held = {tensor for layer in layers for tensor in layer.parameters()} | {norm.weight for norm in norms}
    assert held == set(model.parameters())
    assert is_language_model(model) and list(filter(is_block, model.modules())) == list(model.model.layers)


def test_windows_come_from_where_each_family_keeps_them():
    for family, windows in (("mistral", [7, 7]), ("qwen2", [None, 9]), ("llama2", [None, None])):
        layers = build(family).model.layers
        assert [read_block(layer, backward=False).mixer.window for layer in layers] == windows
    assert read_decoder(build("llama2", sliding_window=5)).attention.window is None


def test_fused_siblings_are_one_layer():
    model = build("qwen3")
    thinbit.fuse(model)
    block = read_block(model.model.layers[0], backward=False)
    assert [layer.out_features for layer in block.linears()] == [(4 + 2 + 2) * 64, 128, 2 * 192, 128]


def test_a_block_refuses_hooks_inside_it_and_backward_hooks_when_asked():
    layer = build("llama2").model.layers[0]
    layer.register_forward_hook(lambda *_: None)
    layer.mlp.up_proj.register_full_backward_hook(lambda *_: None)
    assert read_block(layer, backward=False).ffn.down is layer.mlp.down_proj
    with pytest.raises(UnsupportedError, match=r"^mlp\.up_proj has a hook$"):
        read_block(layer, backward=True)


def test_a_block_refuses_other_modules_and_other_families():
    first, second = build("llama2").model.layers
    first.mlp.act_fn = torch.nn.Tanh()
    del second.mlp.up_proj
    for layer, reason in ((first, "act_fn is a .*Tanh"), (second, "not those"), (second.mlp, "LlamaMLP is not one of")):
        with pytest.raises(UnsupportedError, match=reason):
            read_block(layer, backward=False)


def test_a_replaced_rope_function_is_refused(monkeypatch):
    monkeypatch.setattr(hf.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    with pytest.raises(UnsupportedError, match="apply_rotary_pos_emb"):
        read_decoder(build("llama2"))


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_reading_a_block_breaks_no_graph(family):
    layer, x = build(family).model.layers[0], torch.randn(128)

    def scaled(x):
        try:
            return x * read_block(layer, backward=True).ffn_norm.weight
        except UnsupportedError as error:
            return x * len(error.args[0])

    assert torch.equal(
        torch.compile(scaled, fullgraph=True, backend="eager")(x), x * layer.post_attention_layernorm.weight
    )
    torch.compiler.reset()
    layer.mlp.register_forward_hook(lambda *_: None)
    assert torch.equal(torch.compile(scaled, fullgraph=True, backend="eager")(x), x * len("mlp has a hook"))


def test_dropout_is_refused_only_while_it_drops():
    layer = build("llama2").model.layers[0]
    layer.dropout = torch.nn.Dropout(0.1).eval()
    assert read_block(layer, backward=False).ffn.down is layer.mlp.down_proj
    with pytest.raises(UnsupportedError, match="dropout, in training mode"):
        read_block(layer.train(), backward=False)


def test_partial_rope_is_refused():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    with pytest.raises(UnsupportedError, match="a part of each head"):
        read_decoder(build("llama2", rope_parameters=rope))
