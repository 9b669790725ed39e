"""`thinbit.optimize` on a GPU: its epilogues against float64, and compiled and replayed models against plain ones."""

import copy
import re
import warnings

import pytest
import torch
from compiling import Rotating, Stack, check_short_attention, operator_calls, quantized, relative
from hopper_cases import on_hopper, some
from support import as_multiplied, quantized_linear

import thinbit
from thinbit.compat import inductor
from thinbit.compilation import attention, ops, recording
from thinbit.compilation.attach import graph_count
from thinbit.kernels.gemm.sm90.epilogues import ACTIVATE_FP8, ACTIVATIONS, ADD, STORE
from thinbit.nn import ops as layer_ops

BF16, CUDA = torch.bfloat16, torch.device("cuda", 0)
ROWS = some([128, 5, 4133, 777], 2)


@pytest.fixture(autouse=True)
def replaying_without_gradients(monkeypatch):
    monkeypatch.setattr(recording, "HOST_SHARE", 0)  # another process may keep the GPU busy
    with torch.no_grad():
        yield


def layer_of(inputs, outputs, scheme, dtype=BF16, bias=True):
    return quantized_linear(inputs, outputs, scheme, dtype, bias=bias, device="cuda")[1]


def exact(layer, x):
    y = as_multiplied(layer, x).double() @ layer.encoded().decode().double().T
    return y if layer.bias is None else y + layer.bias.double()


def fused(layers, x, epilogue, activation=None, residual=None, gate=None, inverse=None):
    keys, biased = tuple(each.key for each in layers), tuple(each.bias is not None for each in layers)
    described = ops.Layers(keys, biased, str(x.dtype).removeprefix("torch."), activation)
    assert epilogue is None or bool(ops.kernel_for(described, epilogue, len(x), CUDA)) == on_hopper()
    tensors = [part for each in layers for part in (*each.stored_parts(), each.bias) if part is not None]
    operand = ops.quantize_rows(x, keys[0]) if ops.code_spec(layers[0].header) else (x, None)
    return ops.fused_linear(*operand, tensors, described.key, residual, gate, inverse)


def assert_near(y, expected):
    torch.testing.assert_close(y.double(), expected, rtol=2**-7, atol=0.03)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("scheme", ["fp8+fp8", "int4:g128"])
def test_joined_layers_give_each_ones_result(scheme, rows):
    layers = [layer_of(1024, outputs, scheme, bias=outputs != 192) for outputs in (1024, 192, 320)]
    x = torch.randn(rows, 1024, device=CUDA, dtype=BF16)
    assert_near(fused(layers, x, STORE), torch.cat([exact(layer, x) for layer in layers], 1))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("scheme", "dtype"), [("fp8+fp8", BF16), ("int8", torch.float16)])
def test_the_residual_and_the_gate_go_into_the_epilogue(scheme, dtype, rows):
    layer, x = layer_of(1024, 1064, scheme, dtype), torch.randn(rows, 1024, device=CUDA, dtype=dtype)
    residual, gate = torch.randn(rows, 1064, device=CUDA, dtype=dtype), torch.rand(1064, device=CUDA)
    before = residual.clone()
    assert_near(fused([layer], x, ADD, residual=residual), residual + exact(layer, x))
    assert_near(fused([layer], x, ADD, residual=residual, gate=gate), residual + gate * exact(layer, x))
    assert torch.equal(residual, before)


@pytest.mark.parametrize("rows", [128, 4133])
def test_activations_go_into_the_epilogue(rows):
    layer, x = layer_of(1024, 1040, "fp8+fp8"), 3 * torch.randn(rows, 1024, device=CUDA, dtype=BF16)
    for name, activation in ACTIVATIONS.items():
        assert_near(fused([layer], x, None, name), activation.function(exact(layer, x)))


@pytest.mark.parametrize("rows", [7, 1500, 4133])
def test_an_activation_is_stored_as_codes_with_a_scale_for_each_row(rows):
    layer, x = layer_of(1024, 1040, "fp8+fp8"), torch.randn(rows, 1024, device=CUDA, dtype=BF16)
    inverse = 2 + 30 * torch.rand(rows, 1, device=CUDA)
    codes = fused([layer], x, ACTIVATE_FP8 if rows > 2048 else None, "gelu", inverse=inverse)
    expected = torch.nn.functional.gelu(exact(layer, x))
    torch.testing.assert_close(codes.double() / inverse, expected, rtol=0.07, atol=0.01)


@pytest.mark.parametrize("scheme", ["fp8+fp8", "int4:g128", "fp8:block+fp8:block", "fp8:tensor+fp8:tensor"])
def test_prepared_launches_follow_the_input_and_the_bias(scheme):
    layer = layer_of(1024, 1064, scheme)
    assert layer_ops._prepared(layer.key, torch.Size((2, 64, 1024)), BF16, 0)
    for turn in range(6):
        x = torch.randn(2 * 64 * 1024 + 1, device=CUDA, dtype=BF16)[turn % 2 :][: 2 * 64 * 1024].view(2, 64, 1024)
        x.mul_(0.5**turn)
        layer.bias.data = torch.randn(1064, device=CUDA, dtype=torch.float32 if turn == 4 else BF16)
        assert_near(layer(x).flatten(0, 1), exact(layer, x.flatten(0, 1)))


def test_every_measured_attention_agrees_with_float64():
    q, k, v = torch.randn(2, 197, 3, 4, 64, device=CUDA, dtype=BF16).unbind(2)
    call = attention.Call(q, k, v, None, False, 0.125, False)
    expected = torch.einsum(
        "bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()).div(8).softmax(-1), v.double()
    )
    times = attention._measure(call)
    assert {"torch", "FlashAttention", attention.SHORT} <= set(times) and ("thinbit" in times) == on_hopper()
    for name in times:
        torch.testing.assert_close(attention._kernel(name)(call).double(), expected, rtol=0.01, atol=0.01)


def test_short_attention_agrees_with_float64():
    check_short_attention(CUDA)


def test_a_query_whose_keys_are_all_masked_gets_zeros():
    q, k, v = torch.randn(3, 2, 4, 128, 64, device=CUDA, dtype=BF16)
    mask = torch.rand(2, 1, 128, 128, device=CUDA) > 0.5
    mask[0, 0, 5] = False
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    expected[0, :, 5] = 0  # what torch gives there depends on its backend
    with attention.measuring():
        torch.testing.assert_close(attention.measured(q, k, v, mask), expected, rtol=0.02, atol=0.02)


def test_wide_rows_compile_with_an_index_that_depends_on_the_row_alone():
    def normed(text, image, weights):
        return torch.nn.functional.layer_norm(torch.cat([text, image], 1) * weights[:, None, None], (3072,))

    inputs = [torch.randn(size, device=CUDA) for size in ((3, 7, 3072), (3, 100, 3072), 3)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "thinbit")
        y = torch.compile(normed, backend=inductor.compile_graph)(*inputs)
    torch.testing.assert_close(y, normed(*inputs), rtol=1e-4, atol=1e-4)


def test_each_of_inductors_kernels_waits_for_the_earlier_ones_before_any_access():
    from torch._inductor.utils import run_and_get_code

    def independent(x, y):
        return x.sin(), torch.zeros(77, device=CUDA), y.softmax(-1)

    inputs = [torch.randn(5, size, device=CUDA) for size in (100, 70_000)]
    _, (code,) = run_and_get_code(torch.compile(independent, backend=inductor.compile_graph), *inputs)
    kernels = code.split("@triton.jit")[1:]
    assert len(kernels) >= 3
    for kernel in kernels:
        assert re.search(r"gdc_wait|tl\.load|tl\.store", kernel)[0] == "gdc_wait", kernel


def test_the_users_own_torch_compile_fuses():
    model = quantized(Stack(1024, depth=1).to(CUDA, BF16), "fp8+fp8")
    x, gate = torch.randn(2, 2100, 1024, device=CUDA, dtype=BF16), torch.randn(2, 1, 1024, device=CUDA, dtype=BF16)
    compiled = torch.compile(model, fullgraph=True)
    assert relative(compiled(x, gate), model(x, gate)) < 0.015
    calls = operator_calls(lambda: compiled(x, gate))
    if on_hopper():
        assert calls.count("fused_linear") == 4 and "weight_bound" in calls and "linear" not in calls
    else:  # the portable GEMM takes only decoding's epilogues
        assert "linear" in calls and "fused_linear" not in calls


def test_a_replayed_model_is_never_stale():
    model = Stack(1024).to(CUDA, BF16).eval()
    thinbit.optimize(model, "fp8+fp8")

    def check(graphs):
        plain = copy.deepcopy(model)
        inputs = [torch.randn(2, 100, 1024, device=CUDA, dtype=BF16) for _ in range(4)]
        for x, y in zip(inputs, [model(x) for x in inputs], strict=True):
            assert relative(y, plain(x)) < 0.02
        assert graph_count(model) == graphs, thinbit.Plan.of(model).notes

    check(1)
    model.blocks[1].down.bias.add_(torch.randn(1024, device=CUDA))
    check(1)
    model.norm.eps = 9.0
    check(1)
    model.norm.weight = torch.nn.Parameter(2 * model.norm.weight)
    check(1)
    model.blocks[0].mixes.bias.data = torch.randn(1024, device=CUDA, dtype=BF16)
    check(1)
    with model.blocks[0].up.register_forward_hook(lambda module, args, y: 3 * y), pytest.warns(match="has a hook"):
        check(0)
    check(1)
    model.cpu()
    assert graph_count(model) == 0
    model.cuda()
    check(1)


def test_bert_replays_with_and_without_a_mask():
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=1024, num_hidden_layers=2, num_attention_heads=16, intermediate_size=1024)
    model = BertModel(config).to(CUDA, BF16).eval()
    thinbit.optimize(model, "fp8+fp8")
    plain = copy.deepcopy(model)
    with torch.inference_mode():
        for length in (None, None, None, 50, 50, 100, 9, 100):
            ids = torch.randint(1000, (2, 100), device=CUDA)
            mask = length and (torch.arange(100, device=CUDA) < length).long().expand(2, -1)
            y, expected = model(ids, attention_mask=mask), plain(ids, attention_mask=mask)
            assert type(y) is type(expected) and relative(y.last_hidden_state, expected.last_hidden_state) < 0.03
    assert graph_count(model) >= 2 and "no CUDA graph" not in str(thinbit.Plan.of(model))


def test_a_model_that_waits_for_the_gpu_still_runs():
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Stack(64)

        def forward(self, x):
            return self.inner(x if x.sum() > 0 else -x)

    model = Branching().to(CUDA, BF16).eval()
    plain = copy.deepcopy(model)
    thinbit.optimize(model)
    for sign in (1, 1, 1, -1, 1, -1):
        x = torch.randn(2, 16, 64, device=CUDA, dtype=BF16) + sign
        assert relative(model(x), plain(x)) < 0.01
    assert any("waits for the GPU" in note for note in thinbit.Plan.of(model).notes)
    assert graph_count(model) == 1  # of the module inside


def test_the_blocks_of_a_forward_that_waits_for_the_gpu_replay_their_own_graphs():
    class Trimming(Stack):
        def forward(self, x, length, gate):
            return super().forward(x[:, : length.item()].contiguous(), gate)

    model = Trimming(1024, depth=3).to(CUDA, BF16).eval()
    thinbit.optimize(model, "fp8+fp8")
    plain, length = copy.deepcopy(model), torch.tensor(100, device=CUDA)
    inputs = [(x, length, x[0, 0].tanh()) for x in torch.randn(7, 2, 128, 1024, device=CUDA, dtype=BF16)]
    for each, y in zip(inputs, [model(*each) for each in inputs], strict=True):
        assert relative(y, plain(*each)) < 0.03
    assert graph_count(model) == 3, thinbit.Plan.of(model).notes


@pytest.mark.parametrize("waits", [False, True])
def test_cpu_tensors_are_constants_of_a_graph_and_never_stale(waits, monkeypatch):
    class Model(Rotating):
        def forward(self, x, angles):
            return super().forward(x * x.max().sign().item() if waits else x, angles)

    monkeypatch.setattr("thinbit.compilation.recording.HOST_SHARE", 0)
    model = Model().to(CUDA).eval()
    plain = copy.deepcopy(model)
    thinbit.optimize(model)
    for angles in (None, torch.randn(64, dtype=torch.float64)):
        for _ in range(2):
            for x in torch.randn(6, 2, 16, 64, device=CUDA):
                assert relative(model(x, angles), plain(x, angles)) < 0.01
            assert graph_count(model) == (3 if waits else 1), thinbit.Plan.of(model).notes
            for table in (*model.tables, *plain.tables) if angles is None else (angles,):
                table.numpy()[:] *= -1
        thinbit.optimize(model)


def test_auto_measures_the_compiled_model(monkeypatch):
    monkeypatch.setattr("thinbit.autotune.arguments.DEFAULT_SCHEMES", {"cuda": ("fp8+fp8",)})
    model = Stack(1024, depth=1).to(CUDA, BF16).eval()
    plain, inputs = copy.deepcopy(model), [*torch.randn(2, 8, 512, 1024, device=CUDA, dtype=BF16)]
    plan = thinbit.optimize(model, "auto", inputs=inputs, budget=0.05)
    assert plan.result.float_seconds and not any("failed" in note or "cannot" in note for note in plan.notes), plan
    assert all(layer.float_microseconds for layer in plan), plan
    assert relative(model(inputs[1]), plain(inputs[1])) < 0.05
