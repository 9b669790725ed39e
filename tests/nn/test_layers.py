import copy
import pickle
from dataclasses import replace

import pytest
import torch
from support import DENSE_SCHEMES, DTYPES, SCHEMES, batch_for, mlp, quantized_linear, relative, tiny
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import thinbit

FAMILIES = ["int8", "int8+int8", "int4:g32", "fp8+fp8", "mxfp4"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 64), (100, 64), (768, 2)])
def test_usual_error_on_any_shape(scheme, dtype, inputs, outputs):
    plain, layer = quantized_linear(inputs, outputs, scheme, dtype)
    x = torch.randn(64, inputs).to(dtype)
    assert isinstance(layer, nn.Linear) and layer(x).dtype == dtype
    assert 0 < relative(layer(x), plain(x)) < SCHEMES[scheme]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_row_zero_weight_and_zero_input_give_the_bias(scheme, dtype):
    x = torch.randn(3, 128).to(dtype)
    for rows in (slice(2, 3), slice(None)):
        layer = nn.Linear(128, 8, dtype=dtype).requires_grad_(False)
        layer.weight[rows] = 0
        thinbit.quantize(layer, scheme)
        assert torch.equal(layer(x)[:, rows], layer.bias[rows].expand(3, -1))
        assert torch.equal(layer(torch.zeros_like(x)), layer.bias.expand(3, -1))


@pytest.mark.parametrize("scheme", DENSE_SCHEMES)
def test_float16_sum_does_not_overflow(scheme):
    layer = nn.Linear(128, 8, bias=False, dtype=torch.float16).requires_grad_(False)
    layer.weight.fill_(0.01)
    thinbit.quantize(layer, scheme)
    y = layer(torch.full((1, 128), 5.0, dtype=torch.float16))
    torch.testing.assert_close(y, torch.full_like(y, 6.4), rtol=SCHEMES[scheme] * 2, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_empty_batch_has_the_right_shape_and_zero_gradients(scheme):
    layer = nn.Linear(128, 8)
    thinbit.quantize(layer, scheme)
    x = torch.empty(0, 128, requires_grad=True)
    layer(x).sum().backward()
    assert layer(x).shape == (0, 8) and x.grad.shape == x.shape and torch.equal(layer.bias.grad, torch.zeros(8))
    assert layer(torch.empty(2, 0, 128)).shape == (2, 0, 8)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_gradients_are_those_of_the_decoded_weight(scheme):
    layer = nn.Linear(64, 32)
    thinbit.quantize(layer, scheme)
    layer.requires_grad_(True)
    x, grad = torch.randn(2, 7, 64, requires_grad=True), torch.randn(2, 7, 32)
    layer(x).mul_(2).backward(grad)
    torch.testing.assert_close(x.grad, 2 * grad @ layer.encoded().decode())
    torch.testing.assert_close(layer.bias.grad, 2 * grad.sum((0, 1)))
    assert [name for name, p in copy.deepcopy(layer).requires_grad_().named_parameters() if p.requires_grad] == ["bias"]


@pytest.mark.parametrize("scheme", FAMILIES)
def test_changing_dtype_leaves_the_weight_alone(scheme):
    plain, layer = quantized_linear(64, 32, scheme, torch.bfloat16)
    values, x = layer.encoded().decode(), torch.randn(5, 64)
    for dtype in (torch.float32, torch.float16, torch.float64, torch.bfloat16):
        layer.to(dtype)
        assert layer.weight.dtype == layer(x.to(dtype)).dtype == dtype
        assert relative(layer(x.to(dtype)), plain(x.bfloat16())) < SCHEMES[scheme]
    assert torch.equal(layer.type(torch.float32).weight.clone(), values)


@pytest.mark.parametrize("scheme", FAMILIES)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_autocast_gives_the_dtype_that_linear_would(scheme, dtype):
    plain, layer = quantized_linear(64, 32, scheme)
    x = torch.randn(5, 64, requires_grad=True)
    with torch.autocast("cpu", dtype):
        y, expected = layer(x), plain(x)
    y.sum().backward()
    assert y.dtype == expected.dtype and relative(y, expected) < SCHEMES[scheme] and x.grad.dtype == torch.float32


def test_weight_reads_as_its_decoded_values():
    layer = nn.Linear(64, 32)
    expected = thinbit.encode(layer.weight, "int4:g32").decode()
    thinbit.quantize(layer, "int4:g32", search=False)
    assert torch.equal(layer.weight, expected) and torch.equal(layer.weight.data.T * 1, expected.T)
    assert layer.weight.tolist() == layer.weight.detach().numpy().tolist() == expected.tolist()
    assert torch.equal(copy.deepcopy(layer.weight), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(32, 64))),
        lambda layer: setattr(layer.weight.T, "data", torch.zeros(64, 32)),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.data[:4].add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.t().mul_(2),
        lambda layer: layer.reset_parameters(),
        lambda layer: torch.zeros(32, 64, out=layer.weight),
    ],
)
def test_writing_to_the_weight_is_refused(write):
    with pytest.raises(thinbit.ThinbitError, match="read-only"):
        write(quantized_linear(64, 32, "int8")[1])


@pytest.mark.parametrize("x", [torch.zeros(2, 32), torch.zeros(2, 128), torch.zeros(2, 64, dtype=torch.long)])
def test_wrong_input_is_refused(x):
    with pytest.raises(thinbit.ThinbitError, match=r"\(\.\.\., 64\)"):
        quantized_linear(64, 32, "int8")[1](x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_stay_tied(duplicate):
    model, batch = tiny("llama"), batch_for("llama")
    thinbit.quantize(model, "int4:g32")
    expected, other = model(**batch).logits, duplicate(model)
    assert other.lm_head.codes is other.model.embed_tokens.codes is not model.lm_head.codes
    assert torch.equal(other(**batch).logits, expected)


@pytest.mark.parametrize("kernel", ["triton_widen", "triton_dynamic"])
def test_an_unpickled_layer_names_the_kernels_that_it_runs(kernel):
    layer, x = quantized_linear(64, 32, "fp8+fp8")[1], torch.randn(3, 64)
    header, expected = layer.header, layer(x)
    layer._shared.key = replace(header, route=((None, kernel),)).key
    loaded = pickle.loads(pickle.dumps(layer))
    assert loaded.header == header and torch.equal(loaded(x), expected)


@pytest.mark.parametrize("scheme", FAMILIES)
def test_one_graph_serves_every_row_count(scheme):
    torch._dynamo.reset()
    model, counter = mlp(64, 48, 16), CompileCounterWithBackend("aot_eager")
    thinbit.quantize(model, scheme)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (2, 3, 16, 17, 64, 65, 200):
        x = torch.randn(rows, 64, requires_grad=True)
        y, expected = compiled(x), model(x)
        assert torch.equal(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x)[0] for output in (y, expected)))
    assert counter.frame_count == 1


def test_inductor_compiles_a_tied_model_whole():
    torch._dynamo.reset()
    model, batch = tiny("gpt2", n_layer=1), batch_for("gpt2")
    thinbit.quantize(model, "mxfp8")
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True)(**batch, use_cache=False).logits
        torch.testing.assert_close(logits, model(**batch).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_encoder_layer_calls_its_quantized_layers(compiled):
    """Its fused path would multiply by the decoded weight, and skip the rounding of activations."""
    torch._dynamo.reset()
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True), torch.randn(2, 5, 32)
    thinbit.quantize(layer, "int8+int4")
    expected = layer(x)
    with torch.no_grad():
        run = torch.compile(layer.eval(), backend="aot_eager", fullgraph=True) if compiled else layer.eval()
        torch.testing.assert_close(run(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_encoder_with_a_float_first_layer_takes_padded_batches():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        thinbit.quantize(encoder, "int8", skip=["layers.0"])
        assert 0 < relative(encoder(x, src_key_padding_mask=padding)[~padding], expected[~padding]) < 0.02


@pytest.mark.parametrize("token", [-1, 300])
def test_tied_embedding_refuses_ids_out_of_range(token):
    model = tiny("llama", vocab_size=300)
    thinbit.quantize(model, "int4:g32")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        model(torch.tensor([[token]]))
