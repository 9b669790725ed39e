"""Pointwise convolutions as quantized GEMMs. Expected values are torch's convolution in float64."""

import copy
import pickle
from dataclasses import replace

import diffusers
import peft
import pipelines
import pytest
import torch
import transformers
from support import decoded_twin, quantize_with, relative
from torch import nn
from torch.nn import functional

import thinbit
from thinbit import Plan, ThinbitError
from thinbit.autotune import sensitivity
from thinbit.autotune.capture import capture
from thinbit.autotune.options import Kind, Option
from thinbit.autotune.subject import Clock, Subject
from thinbit.diffusion import optimize
from thinbit.diffusion.target import block_sites
from thinbit.formats.schemes import parse
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Relative
from thinbit.nn.plan import Layer
from thinbit.recipes.quantize import QuantizeJob, quantize

POINTWISE = [f"transformer_blocks.{index}.ff.{name}" for index in range(2) for name in ("conv_inverted", "conv_point")]


def plan_for(scheme, *names):
    return Plan(tuple(Layer(name=name, scheme=scheme) for name in names))


def quantized_convolutions(plan):
    return [layer.name for layer in plan if len(layer.shape) > 2 and layer.scheme != "float"]


@pytest.mark.parametrize("scheme", ["int8", "int4:g32"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (3,)])
@pytest.mark.parametrize("sides", [(5,), (5, 3), (1, 1), (2, 5, 3)])
def test_values_gradients_and_memory_format_are_torchs(sides, batch, channels_last, scheme):
    layer = getattr(nn, f"Conv{len(sides)}d")(64, 24, 1)
    x = torch.randn(*batch, *sides, 64).movedim(-1, len(batch))
    x = (x if channels_last else x.contiguous()).requires_grad_()
    stock = layer(x)
    quantize_with(layer, scheme, "reference")
    expected = getattr(functional, f"conv{len(sides)}d")(x.double(), layer.weight.double(), layer.bias.double())
    y, slope = layer(x), torch.randn_like(stock)
    torch.testing.assert_close(y.double(), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(y, x, slope), torch.autograd.grad(expected, x, slope.double()))
    assert y.is_contiguous() == (stock.is_contiguous() or len(sides) != 2)


@pytest.mark.parametrize("shape", [(2, 5, 5, 8), (8, 5), (1, 2, 8, 5, 5)])
def test_an_input_of_another_shape_is_refused(shape):
    layer = nn.Conv2d(8, 8, 1)
    thinbit.quantize(layer, plan_for("int8", ""))
    with pytest.raises(ThinbitError, match="takes 8 channels"):
        layer(torch.ones(shape))


def test_any_other_convolution_stays_in_float_with_a_reason():
    hooked = nn.Conv2d(8, 8, 1)
    hooked.forward = lambda x: x
    others = [nn.Conv2d(8, 8, 1, **{option: 2}) for option in ("stride", "padding", "groups")]
    others += [nn.Conv2d(8, 8, (1, 3)), nn.ConvTranspose2d(8, 8, 1), type("Own", (nn.Conv2d,), {})(8, 8, 1), hooked]
    others += [nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, stride=2)]
    others[-1].weight = others[-2].weight
    plan = thinbit.quantize(nn.ModuleList(others), plan_for("int8", *map(str, range(len(others)))))
    assert len(plan) == len(others) - 1 and all(layer.scheme == "float" and layer.reason for layer in plan)


def test_one_scheme_leaves_the_convolutions_of_other_networks():
    for model in (pipelines.sana()[0], pipelines.pixart().vae):
        assert not quantized_convolutions(thinbit.quantize(model, "int8"))
    sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32}
    controlnet = diffusers.ControlNetModel(**sizes, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"))
    assert not quantized_convolutions(optimize(controlnet, "int8"))


@torch.no_grad()
def test_sana_is_optimized_stored_and_dequantized(tmp_path):
    model, step = pipelines.sana()
    plan = optimize(model, "int8")
    assert quantized_convolutions(plan) == POINTWISE and plan[POINTWISE[0]].shape == (320, 64, 1, 1)
    y = model(**step)[0]
    twin = decoded_twin(pipelines.sana()[0], model)
    assert relative(y, twin.double()(**{name: each.double() for name, each in step.items()})[0]) < 1e-3

    thinbit.save(model, tmp_path / "model")
    plan.save(tmp_path / "plan.json")
    loaded, planned = pipelines.sana()[0], pipelines.sana()[0]
    thinbit.load(tmp_path / "model", loaded)
    optimize(planned, Plan.load(tmp_path / "plan.json"))
    for other in (loaded, planned, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert quantized_convolutions(Plan.of(other)) == POINTWISE and torch.equal(other(**step)[0], y)

    thinbit.dequantize(loaded)
    assert type(loaded.get_submodule(POINTWISE[0])) is nn.Conv2d
    torch.testing.assert_close(loaded.state_dict(), twin.float().state_dict(), atol=0, rtol=0)


def test_a_plan_or_a_checkpoint_with_float_convolutions_keeps_them(tmp_path):
    model, _ = pipelines.sana()
    plan = thinbit.quantize(model, "int8")
    thinbit.save(model, tmp_path / "model")
    rows = [replace(layer, shape=(320, 64, 1, 1)) if "inverted" in layer.name else layer for layer in plan]
    assert not quantized_convolutions(optimize(pipelines.sana()[0], Plan(tuple(rows))))
    loaded = pipelines.sana()[0]
    thinbit.load(tmp_path / "model", loaded)
    assert not quantized_convolutions(optimize(loaded))
    skipped = optimize(pipelines.sana()[0], "int8", skip="*.conv_point")
    assert quantized_convolutions(skipped) == POINTWISE[::2]


@torch.no_grad()
def test_a_checkpoint_with_float_convolutions_loads_over_quantized_ones(tmp_path):
    earlier, step = pipelines.sana()
    thinbit.save(earlier, tmp_path / "float")
    optimize(earlier, "int8", skip=["*.conv_inverted", "*.conv_point"])
    thinbit.save(earlier, tmp_path / "earlier")
    model = pipelines.sana()[0]
    optimize(model, "int8")
    before = model(**step)[0]
    with pytest.raises(ThinbitError, match="is already int8"):
        thinbit.load(tmp_path / "float", model)
    assert quantized_convolutions(Plan.of(model)) == POINTWISE and torch.equal(model(**step)[0], before)
    thinbit.load(tmp_path / "earlier", model)
    assert not quantized_convolutions(Plan.of(model)) and torch.equal(model(**step)[0], earlier(**step)[0])


@torch.no_grad()
def test_a_lora_runs_on_it_and_merges():
    model, step = pipelines.sana()
    optimize(model, "int8")
    twin, before = decoded_twin(pipelines.sana()[0], model), model(**step)[0]
    for each in (model, twin):
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(r=4, target_modules=["conv_inverted", "conv_point"], init_lora_weights=False))
    expected = twin(**step)[0]
    assert relative(model(**step)[0], expected) < 1e-3 < 0.015 < relative(before, expected)
    model.fuse_lora()
    model.unload_lora()
    assert relative(model(**step)[0], expected) < 0.002


class Permute(nn.Module):
    def __init__(self, *order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x.permute(self.order)


def with_linear_twin():
    """Two models that compute the same from [batch, height, width, 64]. Their layer "1" is all that differs."""
    convolution, linear, head = nn.Conv2d(64, 32, 1), nn.Linear(64, 32), nn.Linear(32, 16)
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    model = nn.Sequential(Permute(0, 3, 1, 2), convolution, Permute(0, 2, 3, 1), nn.Tanh(), head)
    return model, nn.Sequential(nn.Identity(), linear, nn.Identity(), nn.Tanh(), copy.deepcopy(head))


@pytest.mark.parametrize("effort", ["normal", "best"])
def test_calibration_gains_what_it_does_for_a_linear_layer(effort):
    mixing = torch.randn(8, 64) / 3
    batches = [torch.randn(2, 6, 5, 8) @ mixing + 0.02 * torch.randn(2, 6, 5, 64) for _ in range(5)]
    model, twin = with_linear_twin()
    rounded, expected, plan = copy.deepcopy(model), model(batches[0]), plan_for("int4:g32", "1")
    thinbit.quantize(rounded, plan)
    for each in (model, twin):
        notes = thinbit.quantize(each, plan, calibration=batches[1:], effort=effort, fold=False).notes
        assert "Calibrated on 240 tokens." in notes
    error, linear_error, plain_error = (relative(each(batches[0]), expected) for each in (model, twin, rounded))
    assert error == pytest.approx(linear_error, rel=0.1) and error < plain_error / 2


def test_auto_may_choose_them(scripted, monkeypatch):
    def step_seconds(transformer, image):
        return 1 - 0.1 * len(quantized_convolutions(Plan.of(transformer)))

    monkeypatch.setattr("thinbit.diffusion.trials.step_seconds", step_seconds)
    model, step = pipelines.sana()
    steps = [step | {"hidden_states": torch.randn(2, 4, 8, 8)} for _ in range(4)]
    assert quantized_convolutions(optimize(model, "auto", schemes=["int8"], inputs=steps)) == POINTWISE


@torch.no_grad()
def test_the_search_sees_its_rows_and_its_error():
    model, step = pipelines.sana()
    site = next(site for site in block_sites(model, ()) if site.name == POINTWISE[0])
    ((shape, calls),) = capture(lambda: model(**step), [site])[site].items()
    assert (shape.rows, shape.in_features, shape.out_features, calls) == (128, 64, 320, 1)
    subject, batches = Subject(model, torch.device("cpu"), Relative(), Clock(None)), [Batch(kwargs=step)] * 8
    option = Option(Kind(parse("int4:g32")), (), 0.0, 0)
    estimate = sensitivity._by_gradient(subject, {site: [option]}, batches, set())[site][option] ** 0.5
    assert estimate == pytest.approx(subject.error({site: option.worst_choice}, batches[:1]).value, rel=0.3)


@torch.no_grad()
def test_a_transformers_model_is_streamed_loaded_and_exported_by_a_plan(tmp_path):
    sizes = {"hidden_size": 32, "embedding_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.SqueezeBertConfig(**sizes, vocab_size=50, num_hidden_layers=1)
    model, ids = transformers.SqueezeBertModel(config).eval(), torch.randint(50, (2, 9))
    model.save_pretrained(tmp_path / "float")
    plan = plan_for("int8", "encoder.layers.0.post_attention.conv1d", "pooler.dense")
    plan.save(tmp_path / "plan.json")
    assert len(quantized_convolutions(thinbit.quantize(model, plan))) == 1

    quantize(QuantizeJob(model=str(tmp_path / "float"), out=tmp_path / "streamed", plan=tmp_path / "plan.json"))
    on_load = type(model).from_pretrained(tmp_path / "float", quantization_config=thinbit.ThinbitConfig(plan))
    for other in (thinbit.load(tmp_path / "streamed"), on_load):
        assert len(quantized_convolutions(Plan.of(other))) == 1 and torch.equal(other(ids)[0], model(ids)[0])
    with pytest.warns(UserWarning, match="vLLM does not run"), pytest.warns(UserWarning, match="as floats.*conv1d"):
        thinbit.save(model, tmp_path / "export", format="compressed-tensors")
    exported = thinbit.load(tmp_path / "export")
    assert not quantized_convolutions(Plan.of(exported)) and relative(exported(ids)[0], model(ids)[0]) < 1e-4
