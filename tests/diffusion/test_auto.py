import math
import re

import pipelines
import pytest
import torch
from pipelines import call_options, draw
from support import scheme_of

import thinbit
from thinbit import ThinbitError
from thinbit.autotune import sensitivity
from thinbit.autotune.options import Kind, Option
from thinbit.autotune.subject import Clock, Subject
from thinbit.bench.diffusion_models import image_steps
from thinbit.diffusion import attach, auto, optimize
from thinbit.diffusion.images import plan_images
from thinbit.formats.schemes import parse
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Relative
from thinbit.nn.sites import find_sites

PROMPTS = ["a red fox", "two boats at sea"]


@pytest.fixture
def times(scripted, monkeypatch):
    """A step takes the scripted time of its blocks' layers, and `attention` says what each attention adds."""

    def step_seconds(transformer, image):
        layers = [layer for layer in transformer.transformer_blocks.modules() if isinstance(layer, torch.nn.Linear)]
        return scripted.whole_model(map(scheme_of, layers)) + scripted.attention.get(scripted.attached, 0)

    scripted.attention, scripted.attached = {}, None
    monkeypatch.setattr("thinbit.diffusion.trials.step_seconds", step_seconds)
    return scripted


@pytest.fixture
def eight_bit(times, monkeypatch):
    """Stands in for an H100: "8bit" attaches the 16-bit step, and scales the output by 1 + `times.noise`."""
    hooks = []

    def detach(transformer):
        attach.detach(transformer)
        while hooks:
            hooks.pop().remove()

    def attach_noisy(transformer, switches):
        times.attached = switches.attention
        if switches.attention == "8bit":
            hooks.append(transformer.register_forward_hook(lambda _, args, output: (output[0] * (1 + times.noise),)))
        return attach.attach(transformer, attach.Switches(fuse=switches.fuse, compile=switches.compile))

    for module in ("api", "trials"):
        monkeypatch.setattr(f"thinbit.diffusion.{module}.attach", attach_noisy)
        monkeypatch.setattr(f"thinbit.diffusion.{module}.detach", detach)
    for module in ("api", "auto"):
        monkeypatch.setattr(f"thinbit.diffusion.{module}.attention_refusal", lambda *_: None)
    return times


def tune(pipeline, **arguments):
    arguments = {"schemes": "int8+int8", "prompts": PROMPTS, "call_options": call_options(pipeline)} | arguments
    return optimize(pipeline, "auto", **arguments)


def steps_of(pipeline, prompt, seed=0):
    """Each call of the transformer as (args, kwargs, output)."""
    calls = []
    with pipeline.transformer.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        draw(pipeline, prompt, seed)
    return calls


@torch.no_grad()
def error_on(transformer, steps):
    actual = torch.cat([transformer(*args, **kwargs)[0] for args, kwargs, _ in steps])
    expected = torch.cat([output[0] for *_, output in steps])
    return float((actual - expected).norm() / expected.norm())


def quantized(plan):
    return {layer.name for layer in plan if layer.scheme != "float"}


@pytest.mark.parametrize("build", [pipelines.pixart, pipelines.flux, pipelines.other])
def test_the_budget_holds_on_held_out_steps_and_carries_over_to_another_prompt(build, times):
    everything, pipeline = build(), build()
    held_out, unseen = steps_of(pipeline, PROMPTS[1], seed=1), steps_of(pipeline, "an old green door", seed=7)
    expected, uniform = draw(pipeline, PROMPTS[1], seed=1), optimize(everything, "int8+int8")
    budget = 0.7 * error_on(everything.transformer, unseen)
    random_state = torch.get_rng_state()
    plan = tune(pipeline, budget=budget)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert set() < quantized(plan) < quantized(uniform)
    assert plan.result.error <= budget and error_on(pipeline.transformer, unseen) <= 1.1 * budget
    assert plan.result.error == pytest.approx(error_on(pipeline.transformer, held_out), rel=1e-3)
    assert plan.result.budget == budget and plan.result.seconds < plan.result.float_seconds
    assert thinbit.Plan.of(pipeline.transformer).result == plan.result
    assert not pipeline.transformer.is_gradient_checkpointing
    noise = (draw(pipeline, PROMPTS[1], seed=1) - expected).square().mean().sqrt()
    (stated,) = re.findall(r"PSNR of the final latents .*: ([\d.]+) dB", str(plan))
    assert float(stated) == pytest.approx(20 * math.log10((expected.max() - expected.min()) / noise), abs=0.06)
    if build is pipelines.flux:
        for block in ("single_transformer_blocks.0", "single_transformer_blocks.1"):
            joined = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
            assert len({plan[f"{block}.{name}"].scheme for name in joined}) == 1


def test_a_bare_transformer_is_tuned_on_inputs_and_prompt_only_layers_stay_float(times):
    pipeline = pipelines.pixart()
    steps = steps_of(pipeline, PROMPTS[0])
    inputs = [{"hidden_states": args[0], **kwargs} for args, kwargs, _ in steps]
    plan = optimize(pipeline.transformer, "auto", inputs=inputs, schemes="int8+int8")
    assert plan["transformer_blocks.0.ff.net.2"].scheme == "int8+int8"
    assert "once for each image" in plan["transformer_blocks.0.attn2.to_k"].reason
    assert plan.result.error == pytest.approx(error_on(pipeline.transformer, steps[1::2]), rel=1e-3)
    assert plan.result.budget == 0.05 and "PSNR" not in str(plan)


def test_float_is_kept_if_the_whole_step_is_not_faster(times):
    times.whole_model = lambda schemes: 1.0
    pipeline = pipelines.pixart()
    expected, plan = draw(pipeline), tune(pipeline, budget=math.inf)
    assert not quantized(plan) and "is not faster (1.00x" in str(plan)
    torch.testing.assert_close(draw(pipeline), expected, rtol=1e-4, atol=1e-3)


def test_sparsify_offers_pruned_weights(times):
    times.relative["int8:2of4+int8"] = 0.1
    plan = tune(pipelines.pixart(), budget=math.inf, sparsify=True)
    assert {layer.scheme for layer in plan} == {"float", "int8:2of4+int8"}


@pytest.mark.parametrize(
    ("noise", "extra_time", "attention", "note"),
    [
        (0.01, -1, "8bit", "Attention: 8bit"),
        (0.01, 1, None, "faster without it"),
        (0.1, -1, None, "error of up to 0.1"),
    ],
)
def test_8bit_attention_must_fit_the_budget_and_be_faster(eight_bit, noise, extra_time, attention, note):
    eight_bit.noise, eight_bit.attention = noise, {"8bit": extra_time}
    pipeline = pipelines.pixart()
    steps, plan = steps_of(pipeline, PROMPTS[1], seed=1), tune(pipeline)
    assert plan.attention == attention and eight_bit.attached == (attention or "auto")
    assert quantized(plan) and note in str(plan)
    assert plan.result.error == pytest.approx(error_on(pipeline.transformer, steps), rel=1e-3)


def test_8bit_attention_that_was_asked_for_must_fit_the_budget(eight_bit):
    eight_bit.noise = 0.1
    with pytest.raises(ThinbitError, match=r"'8bit' alone gives an error of up to 0\.1, over the budget of 0\.05"):
        tune(pipelines.pixart(), attention="8bit", budget=0.05)


def test_recorded_steps_span_the_timesteps_and_share_their_prompt():
    pipeline = pipelines.pixart()
    options = call_options(pipeline) | {"num_inference_steps": 40}
    (image,) = plan_images(pipeline, torch.device("cpu"), "a cat", options).record(pipeline.transformer)
    schedule = pipeline.scheduler.timesteps.tolist()
    places = [schedule.index(int(step.kwargs["timestep"][0])) for step in image]
    assert (places[0], places[-1], len(places)) == (0, 39, 8) and torch.tensor(places).diff().min() >= 4
    assert len({id(step.kwargs["encoder_hidden_states"]) for step in image}) == 1
    steps = auto.Steps.of([image])
    assert len(steps.fit) == len(steps.held_out) == 4 and not set(steps.fit) & set(steps.held_out)


def test_the_backward_pass_holds_one_blocks_activations_and_gives_the_same_estimates(times, monkeypatch):
    def errors_and_saved_bytes():
        pipeline, sizes = pipelines.flux(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            plan = tune(pipeline, prompts=PROMPTS[0])
        return [layer.error for layer in plan if layer.scheme != "float"], sum(sizes)

    errors, saved = errors_and_saved_bytes()
    monkeypatch.setattr("diffusers.FluxTransformer2DModel._supports_gradient_checkpointing", False)
    expected, all_saved = errors_and_saved_bytes()
    assert errors and errors == pytest.approx(expected, rel=1e-3) and saved < all_saved / 4


def test_flux_is_differentiated_without_cudnn_attention_which_cannot_take_its_two_gradient_layouts(monkeypatch):
    seen, attention = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments, **options):
        result = attention(*arguments, **options)
        if result.requires_grad:
            enabled = torch.backends.cuda.cudnn_sdp_enabled()
            result.register_hook(lambda grad: seen.append((enabled, grad.stride())))
        return result

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    model = pipelines.flux().transformer
    site = next(site for site in find_sites(model) if site.name == "x_embedder")
    subject = Subject(model, torch.device("cpu"), Relative(), Clock(None))
    steps = [Batch(kwargs=step) for step in image_steps(model, 1, size=32)[:1]]
    sensitivity.estimate(subject, {site: [Option(Kind(parse("int8")), (), 0.0, 0)]}, steps)
    assert [enabled for enabled, _ in set(seen)] == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()
