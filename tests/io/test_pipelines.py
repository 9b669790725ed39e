import copy
import json
import re
import shutil
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from pipelines import draw, flux, other, pixart
from safetensors.torch import load_file, save_file
from support import python
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thinbit
from thinbit import ThinbitError


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    pipeline, folder = pixart(), tmp_path_factory.mktemp("pipeline") / "out"
    thinbit.quantize(pipeline.transformer, "int8")
    thinbit.quantize(pipeline.text_encoder, "int4:g32")
    thinbit.save(pipeline, folder)
    return pipeline, folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "out")


def test_pipelines_give_identical_images_in_a_fresh_process(tmp_path):
    cases = {
        "pixart": (pixart(torch.bfloat16), {"transformer": "fp8+fp8", "text_encoder": "int8"}),
        "flux": (flux(), {"transformer": "int4:g32", "text_encoder_2": "mxfp6"}),
        "other": (other(), {"text_encoder": "int8"}),
    }
    cases["other"][0].register_modules(text_encoder_3=None, tokenizer_3=None)
    thinbit.fuse(cases["flux"][0].text_encoder_2)
    for name, (pipeline, schemes) in cases.items():
        for component, scheme in schemes.items():
            thinbit.quantize(getattr(pipeline, component), scheme)
        thinbit.save(pipeline, tmp_path / name)
        save_file({"image": draw(pipeline, output_type="pt").contiguous()}, tmp_path / f"{name}.safetensors")
    code = """
import torch, thinbit
from safetensors.torch import load_file
from pipelines import draw
torch.set_num_threads(int(sys.argv[2]))
for name in sys.argv[3:]:
    pipeline = thinbit.load(f"{sys.argv[1]}/{name}")
    print(torch.equal(draw(pipeline, output_type="pt"), load_file(f"{sys.argv[1]}/{name}.safetensors")["image"]))
print(pipeline.text_encoder_3, pipeline.tokenizer_3)
"""
    assert python(code, tmp_path, torch.get_num_threads(), *cases).split() == ["True"] * 3 + ["None"] * 2


def test_plans_come_back_and_no_float_weight_is_made(original):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    (pipeline, folder), shapes, random = original, set(), torch.get_rng_state()
    with Watch():
        loaded = thinbit.load(folder)
    for name in ("transformer", "text_encoder"):
        plan = thinbit.Plan.of(getattr(pipeline, name))
        assert getattr(loaded, name)._thinbit_plan == plan and not getattr(loaded, name).training
        assert shapes and not shapes & {layer.shape for layer in plan if layer.scheme != "float"}
    assert torch.equal(torch.get_rng_state(), random)
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {".json", ".md", ".safetensors"}


@pytest.mark.parametrize("table", [torch.float32, torch.bfloat16])
def test_bare_model_is_rebuilt_with_its_position_table(tmp_path, table):
    """from_pretrained leaves the table in float32, and `.to` rounds it."""
    pipeline = pixart(torch.bfloat16)
    pipeline.transformer.pos_embed.pos_embed = pixart().transformer.pos_embed.pos_embed.to(table)
    thinbit.quantize(pipeline.transformer, "int8")
    expected = draw(pipeline)
    thinbit.save(pipeline.transformer, tmp_path / "out")
    pipeline.transformer = thinbit.load(tmp_path / "out")
    assert type(pipeline.transformer) is diffusers.PixArtTransformer2DModel
    assert pipeline.transformer.pos_embed.pos_embed.dtype == table and torch.equal(draw(pipeline), expected)


def test_tables_outside_the_buffers_have_their_values(tmp_path):
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    model = diffusers.QwenImageTransformer2DModel(**sizes, axes_dims_rope=(4, 6, 6))
    thinbit.save(model, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out").pos_embed.pos_freqs, model.pos_embed.pos_freqs)


def test_settings_and_a_changed_scheduler_come_back(tmp_path):
    parts = pixart()
    scheduler = diffusers.DDIMScheduler.from_config(parts.scheduler.config, beta_end=0.03)
    model = diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1, sample_size=8)
    thinbit.save(diffusers.DiTPipeline(model, parts.vae, scheduler), tmp_path / "dit")
    assert torch.equal(thinbit.load(tmp_path / "dit").scheduler.betas, scheduler.betas)
    wan = diffusers.WanPipeline(parts.tokenizer, None, None, scheduler, boundary_ratio=0.25)
    thinbit.save(wan, tmp_path / "wan")
    loaded = thinbit.load(tmp_path / "wan")
    assert loaded.config.boundary_ratio == 0.25 and loaded.transformer is None


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_slices_of_one_storage_are_not_ties(tmp_path, scheme):
    pipeline = pixart()
    thinbit.quantize(pipeline.transformer, scheme)
    attention = pipeline.transformer.transformer_blocks[0].attn1
    layers = (attention.to_q, attention.to_k, attention.to_v)
    attention.to_k.bias.data.copy_(attention.to_q.bias)  # equal values are no tie either
    for name in attention.to_q._parameters:
        joined = torch.cat([layer._parameters[name].data for layer in layers])
        for layer, rows in zip(layers, joined.chunk(3), strict=True):
            layer._parameters[name].data = rows
    thinbit.save(pipeline, tmp_path / "out")
    loaded = thinbit.load(tmp_path / "out")
    storages = {parameter.untyped_storage().data_ptr() for parameter in loaded.transformer.parameters()}
    assert len(storages) == len(list(pipeline.transformer.parameters()))
    assert torch.equal(draw(loaded), draw(pipeline))


@pytest.mark.parametrize(("build", "scheme"), [(pixart, "float"), (flux, "fp8+fp8"), (other, "int8")])
def test_an_optimized_pipeline_is_optimized_again_without_a_scheme(tmp_path, build, scheme):
    pipeline = build()
    thinbit.diffusion.optimize(pipeline, scheme, attention="torch")
    expected, plan = draw(pipeline), thinbit.Plan.of(pipeline.transformer)
    thinbit.save(pipeline, tmp_path / "out")
    loaded = thinbit.load(tmp_path / "out")
    assert type(loaded.transformer) is getattr(diffusers, type(pipeline.transformer).__name__)
    assert thinbit.Plan.of(loaded.transformer) == plan and plan.attention == "torch"
    assert thinbit.diffusion.optimize(loaded).attention == "torch"
    assert torch.equal(draw(loaded), expected) and torch.equal(draw(pipeline), expected)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def in_tensors(change, component="transformer"):
    return lambda folder: edit_tensors(folder / component, change)


def in_manifest(change):
    return lambda folder: edit_json(folder / "thinbit.json", lambda manifest: change(manifest["pipeline"]))


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


def swap(folder):
    for source, target in (("vae", "was"), ("transformer", "vae"), ("was", "transformer")):
        (folder / source).rename(folder / target)


TABLE = "thinbit.buffers.pos_embed.pos_embed"
DAMAGE = {
    "vae/model.safetensors: is truncated": cut("vae/model.safetensors"),
    "transformer/config.json: not valid JSON": cut("transformer/config.json"),
    "scheduler_config.json: not valid JSON": cut("scheduler/scheduler_config.json"),
    "tokenizer: cannot be loaded": cut("tokenizer/tokenizer.json"),
    "scheduler: cannot be loaded": lambda folder: (folder / "scheduler/scheduler_config.json").write_text("{}"),
    "lost its component 'vae'": lambda folder: shutil.rmtree(folder / "vae"),
    "lost its tokenizer/tokenizer.json": lambda folder: (folder / "tokenizer/tokenizer.json").unlink(),
    "lost its transformer/plan.json": lambda folder: (folder / "transformer/plan.json").unlink(),
    "holds the component 'vae_2'": lambda folder: shutil.copytree(folder / "vae", folder / "vae_2"),
    "vae: does not hold the pipeline's AutoencoderKL": swap,
    "transformer: proj_out.scales": in_tensors(lambda tensors: tensors.pop("proj_out.scales")),
    "transformer: scale_shift_table": in_tensors(lambda tensors: tensors.pop("scale_shift_table")),
    "vae: stray": in_tensors(lambda tensors: tensors.update(stray=torch.ones(1)), "vae"),
    "pos_embed: this buffer is missing": in_tensors(lambda tensors: tensors.pop(TABLE)),
    "pos_embed: is torch.float32 (1, 64, 48)": in_tensors(lambda tensors: tensors.update({TABLE: torch.ones(3)})),
    "stray: the model has no such": in_tensors(lambda t: t.update({"thinbit.buffers.stray": torch.ones(1)})),
    "lacks the component 'vae'": in_manifest(lambda pipeline: pipeline["components"].pop("vae")),
    "holds the component 'vae'": in_manifest(lambda pipeline: pipeline["components"].update(vae=None)),
    "names '../vae'": in_manifest(lambda pipeline: pipeline["components"].update({"../vae": None})),
    "thinbit.json: is damaged": in_manifest(lambda pipeline: pipeline.update(components=7)),
    "'AutoencoderKL' is not a pipeline": in_manifest(lambda pipeline: pipeline.update({"class": "AutoencoderKL"})),
    "'vae' is ['diffusers', 'AutoModel']": in_manifest(
        lambda pipeline: pipeline["components"].update(vae=["diffusers", "AutoModel"])
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(saved, message):
    DAMAGE[message](saved)
    with pytest.raises(ThinbitError, match=re.escape(message)) as caught:
        thinbit.load(saved)
    assert "\n" not in str(caught.value) and str(saved) in str(caught.value)


def test_code_that_a_file_names_is_not_imported(saved, monkeypatch):
    (saved / "vae/own_vae.py").write_text("class AutoencoderKL: ...")
    monkeypatch.syspath_prepend(saved / "vae")
    in_manifest(lambda pipeline: pipeline["components"].update(vae=["own_vae", "AutoencoderKL"]))(saved)
    with pytest.raises(ThinbitError, match="no other code is run"):
        thinbit.load(saved)
    assert "own_vae" not in sys.modules


def test_the_loaders_of_diffusers_fail(original):
    _, folder = original
    with pytest.raises(OSError, match=r"model_index\.json"):
        diffusers.DiffusionPipeline.from_pretrained(folder)
    with pytest.raises(OSError, match="diffusion_pytorch_model"):
        diffusers.PixArtTransformer2DModel.from_pretrained(folder, subfolder="transformer")


def test_one_model_of_a_pipeline_is_filled_but_not_the_pipeline(original):
    (pipeline, folder), fresh = original, pixart()
    for target in (fresh, fresh.transformer):
        with pytest.raises(ThinbitError, match="built, not filled"):
            thinbit.load(folder, target)
    for name in ("transformer", "text_encoder"):
        thinbit.load(folder / name, getattr(fresh, name))
    assert torch.equal(draw(fresh), draw(pipeline))


def test_what_could_not_be_loaded_is_not_saved(saved):
    class Scheduler(diffusers.DDIMScheduler):
        pass

    class Pipeline(diffusers.PixArtSigmaPipeline):
        pass

    adapted, foreign, before = pixart(), pixart(), contents(saved.parent)
    adapted.transformer = flux().transformer
    adapted.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    foreign.scheduler = Scheduler()
    offloaded, cast = pixart(), pixart()
    offloaded.enable_sequential_cpu_offload(device="cpu")
    cast.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    cases = {
        r"text_encoder: shared\.weight: is on the meta device": offloaded,
        "transformer: .* Save before enable_layerwise_casting": cast,
        r"transformer: differs .* at 'transformer_blocks\.0\.attn\.to_q\.weight'.*LoRA": adapted,
        "scheduler: Scheduler is not a component": foreign,
        "Pipeline is not a class of diffusers": Pipeline(**foreign.components),
    }
    for message, pipeline in cases.items():
        with pytest.raises(ThinbitError, match=message):
            thinbit.save(pipeline, saved)
    assert contents(saved.parent) == before


def test_a_subclass_of_a_diffusers_model_is_still_filled(tmp_path):
    class Mine(diffusers.AutoencoderKL):
        pass

    model = Mine(norm_num_groups=4, block_out_channels=(8,))
    target = copy.deepcopy(model)
    nn.init.ones_(model.quant_conv.weight)
    thinbit.save(model, tmp_path / "out")
    with pytest.raises(ThinbitError, match="path, model"):
        thinbit.load(tmp_path / "out")
    assert thinbit.load(tmp_path / "out", target).quant_conv.weight.eq(1).all()


def test_only_an_earlier_checkpoint_is_replaced(original, saved):
    pipeline = thinbit.load(saved)
    pipeline.text_encoder = None
    thinbit.save(pipeline, saved)
    assert not (saved / "text_encoder").exists() and thinbit.load(saved).text_encoder is None
    (saved / "transformer/notes.txt").write_text("mine")
    before = contents(saved.parent)
    with pytest.raises(ThinbitError, match=r"holds 'transformer/notes\.txt'"):
        thinbit.save(original[0], saved)
    assert contents(saved.parent) == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_failure_at_the_last_component_keeps_the_earlier_checkpoint(saved, monkeypatch, fault):
    def fail(self, folder):
        assert (Path(folder).parent / "transformer/model.safetensors").is_file()
        raise fault("no space")

    before = contents(saved.parent)
    monkeypatch.setattr(diffusers.DPMSolverMultistepScheduler, "save_pretrained", fail)
    with pytest.raises(ThinbitError if fault is OSError else fault, match="no space"):
        thinbit.save(pixart(), saved)
    assert contents(saved.parent) == before


def test_without_diffusers_the_message_gives_the_install_command(original, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    for folder in (original[1], original[1] / "transformer"):
        with pytest.raises(ThinbitError, match=re.escape("pip install 'thinbit[diffusion]'")):
            thinbit.load(folder)
