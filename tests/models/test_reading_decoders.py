import pytest
import torch
import transformers as hf
from families import FAMILIES, SIZES, TRAINED, build, config_of

import thinbit
from thinbit.models.decoder import UnsupportedError
from thinbit.models.families import FAMILIES as READERS
from thinbit.models.families import trains_fused
from thinbit.models.reading import _unknown_fields, read_block, read_decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_description_holds_every_parameter_of_the_model(family):
    model = build(family)
    decoder = read_decoder(model)
    held = set()
    for value in (value for part in decoder.parts for name, value in vars(part).items() if name != "module"):
        for each in value if isinstance(value, tuple) else [value]:
            tensors = each.parameters() if isinstance(each, torch.nn.Module) else [each]
            held |= {tensor.data_ptr() for tensor in tensors if isinstance(tensor, torch.Tensor)}
    stored = model.state_dict().values()
    assert held == {tensor.data_ptr() for tensor in stored}
    assert (
        trains_fused(model, "ForCausalLM") == trains_fused(model.model.layers[0], "DecoderLayer") == (family in TRAINED)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_readers_know_every_field_of_their_configs(family):
    """A field that transformers adds needs a look at what it does."""
    config = config_of(family)
    assert _unknown_fields(type(config), READERS[type(config).__module__.split(".")[2]]) == []


def test_a_field_that_the_reader_does_not_know_is_refused_once_it_is_set():
    class LaterConfig(hf.LlamaConfig):
        value_residual: float = 0.0

    assert read_decoder(hf.LlamaForCausalLM(LaterConfig(**SIZES, note_of_the_author="not read by transformers")))
    with pytest.raises(UnsupportedError, match=r"its config sets value_residual to 0\.5"):
        read_decoder(hf.LlamaForCausalLM(LaterConfig(**SIZES, value_residual=0.5)))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4_unified", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma2", {"hidden_activation": "relu"}, "its activation is ReLU|is a .*ReLU"),
        ("granite_moe", {"hidden_act": "gelu"}, "its activation is GELUActivation"),
        ("llama3", {"sliding_window": 8}, "sliding_window to 8"),
        ("mistral", {"sliding_window": None, "attention_chunk_size": 8}, "attention_chunk_size to 8"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "not those"),
        ("qwen3", {"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
        (
            "gemma4_unified",
            {"per_layer_config": {1: {"use_cache": False}}},
            "use_cache for single layers",
        ),
    ],
)
def test_settings_that_a_description_cannot_hold_are_refused(family, settings, reason):
    with pytest.raises(UnsupportedError, match=reason):
        read_decoder(build(family, **settings))


def test_a_stray_window_that_covers_the_context_is_no_obstacle():
    assert read_decoder(build("llama3", sliding_window=4096)).attentions[0].window is None


def test_longrope_is_refused_only_across_its_switch():
    model = build("phi3")
    assert read_decoder(model, range(1, 2049)) and read_decoder(model, range(2049, 4000))
    with pytest.raises(UnsupportedError, match="more than 2048 tokens"):
        read_decoder(model, range(2048, 2050))


def test_windows_come_from_where_each_family_keeps_them():
    for family, windows in (("mistral", [7, 7]), ("qwen2", [None, 9]), ("llama2", [None, None])):
        layers = build(family).model.layers
        assert [read_block(layer, backward=False).mixer.window for layer in layers] == windows


def test_fused_siblings_are_one_layer():
    model = build("qwen3")
    thinbit.fuse(model)
    block = read_block(model.model.layers[0], backward=False)
    assert [
        layer.out_features for layer in (*block.mixer.qkv, block.mixer.out, *block.ffn.gate_up, block.ffn.down)
    ] == [(4 + 2 + 2) * 64, 128, 2 * 192, 128]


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
    for layer, reason in ((first, "act_fn is a .*Tanh"), (second, "not those"), (second.mlp, "no reader for LlamaMLP")):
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
