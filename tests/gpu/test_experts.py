import copy

import accelerate
import pytest
import torch
import transformers
from hopper_cases import on_this_card, precision, some
from support import MIXTURES, as_multiplied, batch_for, relative, tiny

import thinbit
from thinbit.formats.encoding import encode_activations, encode_weight
from thinbit.formats.schemes import parse
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.gemm.sm90.grouped import eight_bit
from thinbit.nn.experts import QuantStack, fuses_gate, gated
from thinbit.nn.layers import Stored
from thinbit.nn.plan import Layer

SCHEMES = ["int8", "fp8", "fp8:block+fp8:block", "int8+int8", "int4:g32", "int4:sym:f32", "mxfp4", "mxfp6", "nvfp4"]


def stack_of(name, shape, dtype, route=()):
    scheme, stack = parse(name), QuantStack()
    weight = encode_weight(torch.randn(shape, device="cuda") * shape[-1] ** -0.5, scheme.weights)
    stack.hold(Stored.of(weight, scheme, dtype, route), dtype, owner=True)
    assert stack.header.route == ((None, on_this_card("hopper_grouped", name)),)
    return stack, weight.decode().double()


def check(stack, values, ids, repeats):
    x = torch.randn(len(ids) // repeats, values.shape[-1], device="cuda", dtype=stack.weight.dtype)
    wide = as_multiplied(stack, x)
    every = wide.double().repeat_interleave(repeats, 0) @ values.mT
    known = (ids >= 0) & (ids < len(values))
    expected = every[ids * known, torch.arange(len(ids), device="cuda")] * known[:, None]
    step = torch.finfo(x.dtype).eps
    atol = 3 * precision(str(stack.header.scheme), x.dtype)
    y = stack(x, ids)
    torch.testing.assert_close(y.double(), expected, atol=atol, rtol=step)
    assert torch.equal(y, stack(x, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SCHEMES)
def test_each_row_meets_its_own_expert(name, dtype):
    for outputs, inputs in ((3008, 2304), (70, 384 if "+" in name else 208)):
        stack, values = stack_of(name, (6, outputs, inputs), dtype)
        for rows, repeats in ((1, 1), (6, 2), (33, 3), (100, 1), (200, 8), (300, 1), (900, 2)):
            # Experts 1 and 5 have no rows, and 6 and -1 are no experts.
            ids = torch.tensor([0, 2, 3, 3, 3, 3, 4, 6, -1], device="cuda")[torch.randint(9, (rows,), device="cuda")]
            check(stack, values, ids, repeats)


EIGHT_BIT = "fp8+fp8 fp8:block+fp8:block int8+int8 fp8+fp8:fast fp8+fp8:acc32 fp8:tensor+fp8_e5m2 int8:g128+int8:g128"


@pytest.mark.parametrize("name", [*EIGHT_BIT.split()[:3], *some(EIGHT_BIT.split()[3:], 4)])
def test_8_bit_groups_of_every_width(name):
    counts = torch.tensor([1, 31, 32, 33, 64, 65, 0, 96, 97, 128, 129, 600, 200], device="cuda")
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()), device="cuda")]
    grouped = "block" in name or "g128" in name
    for shape, repeats in (((328, 384 if grouped else 208), 4), ((8, 128), 1), ((4104, 1280), 2)):
        check(*stack_of(name, (12, *shape), torch.bfloat16), ids, repeats)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "inner", "activation", "dtype"),
    [
        ("fp8+fp8", 704, Activation(), torch.bfloat16),
        ("fp8:block+fp8:block", 768, Activation(), torch.bfloat16),
        ("int8+int8", 64, Activation("geglu"), torch.float16),
    ],
    ids=str,
)
def test_8_bit_gate_and_up_take_the_activation_as_their_epilogue(name, inner, activation, dtype):
    (up, values), (down, _) = (stack_of(name, (12, *shape), dtype) for shape in ((2 * inner, 512), (512, inner)))
    for tokens in (40, 1500):
        x, ids = torch.randn(tokens, 512, device="cuda", dtype=dtype), torch.randint(13, (2 * tokens,), device="cuda")
        wide = encode_activations(x, up.header.scheme.activations).decode().double().repeat_interleave(2, 0)
        both = (wide @ values.mT)[ids.clamp(max=11), torch.arange(len(ids), device="cuda")] * (ids < 12)[:, None]
        found = eight_bit.gemm(up.problem, x, up.stored_parts(), eight_bit.Rows.of(up.problem, ids), activation)
        torch.testing.assert_close(found.double(), activation(*both.chunk(2, 1)), atol=0.01, rtol=0.008)
        assert fuses_gate(up, down, activation, x, ids)
        assert torch.equal(gated(up, down, activation, x, ids), down(found, ids))
    with down.register_forward_hook(lambda *_: None):
        assert not fuses_gate(up, down, activation, x, ids)


@pytest.mark.parametrize(("experts", "name"), [(1, "fp8"), (31, "fp8"), (32, "fp8"), (200, "fp8"), (200, "fp8+fp8")])
def test_every_routing_fits_in_the_groups(experts, name):
    stored_earlier = ((1024, "hopper_grouped"), (None, "hopper_grouped_widen"))
    stack, values = stack_of(name, (experts, 64, 128), torch.bfloat16, stored_earlier)
    for rows in (31, 64, 129, 3000, 20011):
        each = torch.arange(rows, device="cuda")
        for ids in (each * 0, each % (experts + 1), each.clamp(max=experts), each * 0 - 1):
            check(stack, values, ids, 1)


@pytest.mark.parametrize("weights_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_fused_gate_and_sum_agree_with_those_that_have_a_gradient(kind, weights_dtype):
    model = tiny(kind).bfloat16().cuda()
    name = next(entry.name for entry in thinbit.quantize(model, "int8") if len(entry.shape) == 3)
    x, layer = torch.randn(40, 64, device="cuda").bfloat16(), model.get_submodule(name)
    routing = torch.rand(40, 4, device="cuda").to(weights_dtype).topk(2)[::-1]
    with torch.no_grad():
        fused = layer(x, *routing)
    recorded = layer(x.requires_grad_(), *routing)
    assert relative(fused, recorded) < 0.01 and torch.autograd.grad(recorded.sum(), x)[0].abs().sum() > 0
    with torch.no_grad():
        assert relative(torch.compile(layer, backend="aot_eager", fullgraph=True)(x, *routing), fused) < 0.01


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_runs_in_a_graph_and_agrees_with_the_cpu(kind):
    model, ids = tiny(kind).bfloat16(), batch_for(kind)["input_ids"]
    layers = [Layer(name=e.name, scheme="fp8") for e in thinbit.Plan.of(model) if len(e.shape) == 3]
    host = copy.deepcopy(model)
    thinbit.quantize(host, thinbit.Plan(tuple(layers)))
    assert thinbit.quantize(model.cuda(), thinbit.Plan(tuple(layers)))[layers[0].name].kernels == (
        (None, on_this_card("hopper_grouped")),
    )
    call = (torch.randn(9, 64).bfloat16(), *torch.rand(9, 6).bfloat16().topk(2)[::-1])
    layer, on_gpu, graph = model.get_submodule(layers[0].name), [each.cuda() for each in call], torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(*on_gpu)
        with torch.cuda.graph(graph):
            y = layer(*on_gpu)
    graph.replay()
    assert relative(y.cpu(), host.get_submodule(layers[0].name)(*call)) < 0.02
    tokens = thinbit.Generator(model).generate(ids[:1].cuda(), max_new_tokens=4, stop_tokens=())
    logits = model(tokens[:, :-1]).logits[0, -4:].float()
    chosen = logits.gather(1, tokens[0, -4:, None])[:, 0]
    assert tokens.shape[1] == ids.shape[1] + 4 and (logits.amax(1) - chosen < 0.2 * logits.std(1)).all()


def test_autoquant_times_every_kernel_of_experts():
    model, batches = tiny("qwen3_moe").bfloat16().cuda(), [{"input_ids": torch.randint(256, (2, 8)).cuda()}] * 2
    plan = thinbit.autoquant(model, batches, budget=1, schemes=["fp8"], bits=10)
    assert plan["model.layers.0.mlp.experts"].kernels == (
        (None, on_this_card("hopper_grouped")),
    ) and "failed" not in str(plan)


@pytest.mark.parametrize("scheme", ["int4:g32", "fp8+fp8"])
def test_a_model_quantized_on_the_cpu_is_offloaded_to_or_loaded_on_the_gpu(tmp_path, scheme):
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, batch_for("llama")["input_ids"].cuda()
    tiny("llama").bfloat16().save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float")  # with RoPE's frequencies in float32, as in the others
    thinbit.quantize(model, scheme)
    thinbit.save(model, tmp_path / "out")
    expected = copy.deepcopy(model).cuda()(ids).logits
    places = {"model.layers.1": "cpu"} | dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], 0)
    places |= {"model.rotary_emb": 0, "lm_head": 0}
    for other in (
        accelerate.cpu_offload(copy.deepcopy(model), torch.device("cuda", 0)),
        accelerate.dispatch_model(copy.deepcopy(model), places),
        load(tmp_path / "out", device_map="cuda"),
        load(tmp_path / "out", device_map=places),
        load(tmp_path / "float", device_map=places, quantization_config=thinbit.ThinbitConfig(scheme)),
    ):
        assert {layer.mlp.up_proj.header.route[0][1][:6] for layer in other.model.layers} == {
            on_this_card("hopper")[:6]
        }
        assert relative(other(ids).logits, expected) < 0.01
