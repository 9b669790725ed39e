import contextlib
import copy
import gc
import pickle
import warnings
import weakref

import pipelines
import pytest
import torch
from pipelines import draw
from support import relative

import thinbit
from thinbit.diffusion.attach import Switches, attach, attention_refusal, detach

FUSED = Switches(fuse=True, compile=False)
pytestmark = pytest.mark.filterwarnings("error:thinbit")


@pytest.fixture(params=["pixart", "flux"])
def pair(request):
    """An untouched pipeline, and a copy with the fused step."""
    stock, fast = (getattr(pipelines, request.param)() for _ in range(2))
    attach(fast.transformer, FUSED)
    return stock, fast


def outputs(pipeline, **options):
    """The transformer's, over an image. The final latents of random weights would hide much."""
    found = []
    with pipeline.transformer.register_forward_hook(lambda *call: found.append(call[2][0].float())):
        draw(pipeline, **options)
    return torch.stack(found)


def assert_same(pair, tolerance=1e-5, **options):
    expected, found = (outputs(pipeline, **options) for pipeline in pair)
    assert (found - expected).norm() <= tolerance * expected.norm()


def one_call(pipeline):
    calls = []
    handle = pipeline.transformer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    draw(pipeline)
    handle.remove()
    return calls[0]


def test_other_prompts_sizes_and_batches_match_the_untouched_pipeline(pair):
    cases = [{}, {"prompt": "a blue whale"}, {"height": 48}, {"prompt": ["a", "bc d"]}, {"num_images_per_prompt": 3}]
    for options in [*cases, {"guidance_scale": 1.0}, {"max_sequence_length": 9}, {}]:
        assert_same(pair, **options)


def test_blocks_are_not_called_and_the_prompt_is_projected_once_an_image(pair, monkeypatch):
    model, calls = pair[1].transformer, []
    draw(pair[1])
    projection = getattr(model, "context_embedder", None) or model.caption_projection.linear_1
    original = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *call: calls.append(id(call[1])) or original(*call))
    draw(pair[1], num_inference_steps=3), draw(pair[1], num_inference_steps=3)
    assert calls.count(id(projection.weight)) == 2
    assert not set(calls) & set(map(id, model.transformer_blocks.parameters()))


@pytest.mark.parametrize("scheme", ["int8", "int8+int8", "int4:g32", "nvfp4", "fp8:tensor", "fp8:2of4"])
def test_quantized_layers_give_what_they_give_in_the_models_own_forward(pair, scheme):
    for pipeline in pair:
        thinbit.quantize(pipeline.transformer, scheme)
    assert_same(pair, 1e-4 if scheme in ("fp8:tensor", "fp8:2of4") else 5e-3, num_inference_steps=2)


def test_names_and_values_of_the_state_dict_stay(pair):
    draw(pair[1])
    torch.testing.assert_close(pair[1].transformer.state_dict(), pair[0].transformer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["in place", "through data", "new data", "new parameter"])
def test_changed_weights_are_used(pair, how):
    draw(pair[1])
    for pipeline in pair:
        for name, layer in pipeline.transformer.named_modules():
            if name.endswith(("to_v", "context_embedder")):
                changed = layer.weight.detach() * 3
                if how == "new data":
                    layer.weight.data = changed
                elif how == "new parameter":
                    layer.weight = torch.nn.Parameter(changed)
                else:
                    (layer.weight.detach() if how == "in place" else layer.weight.data).copy_(changed)
    assert_same(pair)


@torch.inference_mode()
def test_a_prompt_changed_in_place_in_the_middle_of_an_image_is_used(pair):
    arguments, options = one_call(pair[0])
    first = pair[1].transformer(*arguments, **options)[0]
    options["encoder_hidden_states"].mul_(-2)
    options["timestep"] = options["timestep"] / 2
    expected, found = (pipeline.transformer(*arguments, **options)[0] for pipeline in pair)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(first, found)


@torch.no_grad()
def test_any_caption_mask_counts():
    stock, fast = (pipelines.pixart().transformer for _ in range(2))
    attach(fast, FUSED)
    call = (torch.randn(3, 4, 16, 16), torch.randn(3, 4, 32) * 9, torch.tensor([7] * 3))
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]])
    for each in (mask, mask.bool(), mask.float(), 1 - mask / 2**13):
        with pytest.warns(UserWarning, match="mask values") if float(each[0, 1]) % 1 else contextlib.nullcontext():
            expected, found = (model(*call, encoder_attention_mask=each).sample for model in (stock, fast))
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


def test_a_lora_loaded_afterwards_counts_and_merging_it_brings_the_step_back():
    from peft import LoraConfig, get_peft_model_state_dict

    donor, pair = pipelines.flux().transformer, (pipelines.flux(), pipelines.flux())
    donor.add_adapter(LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "to_v", "proj_mlp"]))
    lora = {f"transformer.{name}": value * 3 for name, value in get_peft_model_state_dict(donor).items()}
    attach(pair[1].transformer, FUSED)
    before = draw(pair[1])
    for pipeline in pair:
        pipeline.load_lora_weights(dict(lora))
    with pytest.warns(UserWarning, match="slower forward, because .* has a LoRA"):
        assert_same(pair)
    for pipeline in pair:
        pipeline.fuse_lora(), pipeline.unload_lora_weights()
    assert_same(pair)
    assert (draw(pair[1]) - before).norm() > 1e-3 * before.norm()


def test_a_lora_merged_into_quantized_layers_reaches_the_step():
    from peft import LoraConfig, get_peft_model_state_dict

    donor, pair = pipelines.flux().transformer, (pipelines.flux(), pipelines.flux())
    donor.add_adapter(LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "to_v", "proj_mlp"]))
    lora = {f"transformer.{name}": value * 3 for name, value in get_peft_model_state_dict(donor).items()}
    thinbit.diffusion.optimize(pair[1], "fp8:g32")
    before = draw(pair[1])
    for pipeline in pair:
        pipeline.load_lora_weights(dict(lora))
        pipeline.fuse_lora(), pipeline.unload_lora_weights()
    expected = draw(pair[0])
    assert (draw(pair[1]) - expected).norm() < 0.3 * (before - expected).norm()


def test_a_lora_finds_the_layers_of_a_transformer_that_were_fused():
    from peft import LoraConfig

    fused, plain = pipelines.other(), pipelines.other()
    attach(fused.transformer, FUSED)
    before = draw(plain)
    for pipeline in (fused, plain):
        pipeline.transformer.add_adapter(LoraConfig(target_modules=["to_q"]))
        torch.manual_seed(0)
        for name, parameter in sorted(pipeline.transformer.named_parameters()):
            if "lora_" in name:
                parameter.data.normal_(0, 0.5)
    assert relative(draw(fused), draw(plain)) < 1e-4 < relative(before, draw(plain))


def test_a_hook_inside_counts_and_is_named(pair):
    draw(pair[1])
    hooks = [each.transformer.transformer_blocks[1].ff.register_forward_hook(lambda *call: -call[2]) for each in pair]
    with pytest.warns(UserWarning, match="transformer_blocks.1.ff has a hook"):
        assert_same(pair)
    for hook in hooks:
        hook.remove()
    assert_same(pair)


def test_diffusers_own_fusion_counts(pair):
    draw(pair[1])
    pair[1].transformer.fuse_qkv_projections()
    with pytest.warns(UserWarning, match="slower forward"):
        assert_same(pair)


def test_gradients_flow_through_the_models_own_forward(pair):
    arguments, options = one_call(pair[0])
    draw(pair[1])
    pair[0].transformer(*arguments, **options)[0].square().sum().backward()
    with pytest.warns(UserWarning, match="gradients are on"):
        pair[1].transformer(*arguments, **options)[0].square().sum().backward()
    expected, found = ({name: p.grad for name, p in each.transformer.named_parameters()} for each in pair)
    torch.testing.assert_close(found, expected)


def test_pixart_alphas_size_conditions_count():
    from diffusers import PixArtTransformer2DModel

    config = dict(pipelines.pixart().transformer.config) | {
        "use_additional_conditions": True,
        "_use_default_values": [],
    }
    model = PixArtTransformer2DModel.from_config(config).eval().requires_grad_(False)
    conditions = {"resolution": torch.tensor([[32.0, 40]]), "aspect_ratio": torch.tensor([[0.8]])}
    call = (torch.randn(1, 4, 16, 21), torch.randn(1, 5, 32), torch.tensor([7]), conditions)
    expected = model(*call).sample
    attach(model, FUSED)
    torch.testing.assert_close(model(*call).sample, expected, rtol=1e-4, atol=1e-4)


def test_copies_moves_and_detaching(pair):
    stock, fast = pair
    draw(fast)
    for change in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        fast.transformer = change(fast.transformer)
        assert_same(pair)
    with warnings.catch_warnings(action="ignore"):
        stock.to(torch.bfloat16), fast.to(torch.bfloat16)
    assert_same(pair, 3e-2, num_inference_steps=2)
    detach(fast.transformer)
    assert type(fast.transformer) is type(stock.transformer)
    assert_same(pair, 0, num_inference_steps=2)


@pytest.mark.parametrize("first", [False, True])
def test_offloading_hooks_keep_the_step(pair, first, monkeypatch):
    from accelerate import cpu_offload_with_hook

    model = pair[1].transformer
    if first:
        detach(model)
    cpu_offload_with_hook(model, "cpu")
    if first:
        assert not any("bypass" in note for note in attach(model, FUSED))
    expected = draw(pair[0])
    monkeypatch.delattr(type(model.transformer_blocks[0]), "forward")
    monkeypatch.setattr("thinbit.diffusion.watch.alteration", lambda *_, **__: None)
    torch.testing.assert_close(draw(pair[1]), expected, rtol=1e-4, atol=1e-3)


def test_deleting_the_model_frees_its_weights_at_once():
    model = (pipeline := pipelines.pixart()).transformer
    attach(model, FUSED), draw(pipeline)
    weight = weakref.ref(model.proj_out.weight)
    gc.collect(), gc.disable()
    try:
        del model, pipeline
        assert weight() is None
    finally:
        gc.enable()


def test_notes_and_refusals_say_what_runs(pair):
    model = pair[1].transformer
    thinbit.quantize(model, "int8", skip="*.0.*.to_v")
    notes = " ".join(attach(model, FUSED))
    assert "plain torch" in notes and "stay apart" in notes
    assert "H100" in attention_refusal(model, Switches(fuse=True, compile=False, attention="8bit"))


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_joined_weights_are_not_taken_for_tied_ones(pair, scheme, tmp_path):
    from accelerate import Accelerator
    from safetensors.torch import load_file, save_model

    model = pair[1].transformer
    thinbit.quantize(model, scheme)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    draw(pair[1], num_inference_steps=1)
    Accelerator(cpu=True).save_model(model, tmp_path)
    save_model(model, tmp_path / "plain.safetensors")
    for name in ("model.safetensors", "plain.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / name), expected, rtol=0, atol=0)

    places = [parameter.data_ptr() for parameter in model.parameters()]
    attach(model, FUSED), gc.collect(), draw(pair[1], num_inference_steps=1)
    assert [parameter.data_ptr() for parameter in model.parameters()] == places


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("attn1.to_q", lambda old: torch.nn.Sequential(old, torch.nn.Tanh())),
        ("attn1.norm_q", lambda _: torch.nn.RMSNorm(24)),
        ("ff", lambda _: torch.nn.Identity()),
        ("ff.net.1", lambda _: torch.nn.Tanh()),
        ("norm2", lambda _: torch.nn.RMSNorm(48, 1e-6)),
    ],
)
def test_a_part_replaced_by_another_of_torchs_modules_counts(name, change):
    pair = pipelines.pixart(), pipelines.pixart()
    attach(pair[1].transformer, FUSED)
    parent, _, child = f"transformer_blocks.1.{name}".rpartition(".")
    for pipeline in pair:
        holder = pipeline.transformer.get_submodule(parent)
        setattr(holder, child, change(getattr(holder, child)))
    with pytest.warns(UserWarning, match=f"transformer_blocks.1.{name} is not what the model's config builds"):
        assert_same(pair, num_inference_steps=1)


@pytest.mark.parametrize("part", ["", "transformer_blocks.0.ff"])
def test_a_forward_replaced_on_a_class_counts(pair, part, monkeypatch):
    draw(pair[1], num_inference_steps=1)
    kind = type(pair[0].transformer.get_submodule(part))
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *call, **options: -original(*call, **options)[0][None])
    with pytest.warns(UserWarning, match="has its forward replaced"):
        assert_same(pair, num_inference_steps=1)


def test_the_step_comes_back_once_a_cache_is_turned_off():
    from diffusers.hooks import FirstBlockCacheConfig

    pair = pipelines.flux(), pipelines.flux()
    attach(pair[1].transformer, FUSED)
    for pipeline in pair:
        pipeline.transformer.enable_cache(FirstBlockCacheConfig(threshold=9))
    with pytest.warns(UserWarning, match="has its forward replaced"):
        assert_same(pair, num_inference_steps=2)
    for pipeline in pair:
        pipeline.transformer.disable_cache()
    assert_same(pair, num_inference_steps=2)


def test_an_image_that_starts_below_the_last_timestep_uses_merged_weights(pair):
    draw(pair[1], num_inference_steps=1)
    for pipeline in pair:
        model = pipeline.transformer
        (getattr(model, "context_embedder", None) or model.caption_projection.linear_1).weight.data *= 3
    is_flux = hasattr(pair[0], "text_encoder_2")
    assert_same(pair, **({"sigmas": [0.5, 0.2]} if is_flux else {"timesteps": [500, 200]}), num_inference_steps=None)


def test_after_thinbit_fuse_the_note_says_what_to_do():
    model = pipelines.flux().transformer
    thinbit.fuse(model)
    assert "joined by thinbit.fuse" in attach(model, FUSED)[0]


def test_compiling_one_whole_graph_says_what_to_do():
    pipeline = pipelines.pixart()
    attach(pipeline.transformer, FUSED)
    pipeline.transformer = torch.compile(pipeline.transformer, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="optimize with fuse=False"):
        draw(pipeline)
