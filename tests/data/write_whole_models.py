"""Writes version_1/whole_models: objects stored with `torch.save`, each beside an input and its output.

It runs on the source of commit 0610b30, whose module names it imports. The files are never written again.
"""

import gzip
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from thinbit.kernels.hopper.units import TILED
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import thinbit
from thinbit.nn.layers import Quantized
from thinbit.nn.ops import Header
from thinbit.nn.plan import Layer

FOLDER = Path(__file__).parent / "version_1/whole_models"
IDS = torch.arange(1, 13).view(1, 12)


def write(name, model, *args, **kwargs):
    with torch.no_grad():
        output = model(*args, **kwargs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    store(name, {"model": model, "args": args, "kwargs": kwargs, "output": output})


def store(name, content):
    with gzip.GzipFile(FOLDER / f"{name}.pt.gz", "wb", mtime=0) as file:
        torch.save(content, file)


def chain(*schemes):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in schemes))
    thinbit.quantize(model, thinbit.Plan(tuple(Layer(name=str(i), scheme=s) for i, s in enumerate(schemes))))
    for layer in model:
        layer.bias.data.mul_(0.01)  # so that every weight shows in the output
    return model


def llama(kind="Llama"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 32, "initializer_range": 0.2}
    config = getattr(transformers, f"{kind}Config")(**sizes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def experts():
    config = transformers.MixtralConfig(hidden_size=64, intermediate_size=32, num_local_experts=3)
    layer = MixtralExperts(config)
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.1)
    thinbit.quantize(layer, "int4:g32")
    return layer


def as_on_an_h100(layer, route, layout=TILED.name):
    """Gives a layer the header and the layout that it has when it is quantized on an H100."""
    weight, old = layer.encoded(), layer.header
    header = Header(old.scheme, old.shape, route, layout, old.experts)
    for parameter, part in zip(layer._parts(), header.pack(weight), strict=True):
        parameter.data = part
    layer._shared.key = header.key


def plain_torch():
    x = torch.randn(3, 64)
    write("integers", chain("int8", "int4:g32", "int8+int8", "int4:g32:sym:2of4", "int8:tensor"), x)
    write("floats", chain("fp8", "fp8:block", "mxfp4", "mxfp6", "nvfp4", "float:2of4"), x)

    model = chain("int4:g32", "mxfp4", "int8", "fp8+fp8", "int4:sym+fp8")
    for layer in model[:3]:
        as_on_an_h100(layer, ((256, "hopper_weight_only"), (None, "hopper_widen")))
    as_on_an_h100(model[3], ((None, "hopper_8bit"),), "canonical")
    as_on_an_h100(model[4], ((None, "hopper_int4_fp8"),))
    write("h100", model, x)

    model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 40, bias=False))
    model[1].weight = model[0].weight
    thinbit.quantize(model, "int8")
    write("tied", model, IDS)

    model = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    thinbit.quantize(model, "fp8")
    write("encoder_layer", model, torch.randn(1, 5, 32))

    model = nn.ModuleDict({name: nn.Linear(32, 16) for name in "qkv"})
    thinbit.quantize(model, "fp8")
    thinbit.fuse(model)
    write("fused", model["k"], torch.randn(3, 32))

    for recipe in ("fp8", "mxfp4"):
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16))
        thinbit.train.convert(model, recipe, min_features=0)
        write(f"training_{recipe}", model, torch.randn(32, 32))

    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))
    plan = thinbit.autoquant(model, [torch.randn(4, 64) for _ in range(4)], budget=1, schemes=["fp8"], bits=12)
    write("autoquant", model, x)
    store("plan", {"plan": plan, "content": plan.to_dict()})

    encoded = [thinbit.encode(torch.randn(4, 64), name) for name in ("int4:g32", "fp8", "mxfp4", "nvfp4", "int8:2of4")]
    store("encoded", [(each, str(each.spec), each.decode()) for each in encoded])


def with_transformers():
    routing = (torch.randn(5, 64), *torch.rand(5, 3).topk(2)[::-1])
    write("transformers_experts", experts(), *routing)
    layer = experts()
    for stack in layer.modules():
        if isinstance(stack, Quantized):
            as_on_an_h100(stack, ((None, "hopper_grouped"),))
    write("transformers_h100_experts", layer, *routing)

    model = llama("Gemma")
    thinbit.quantize(model, "fp8")
    write("transformers_scaled_embedding", model, IDS)

    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        load = transformers.AutoModelForCausalLM.from_pretrained
        write("transformers_from_pretrained", load(folder, quantization_config=thinbit.ThinbitConfig("fp8")), IDS)

    model = llama()
    thinbit.train.convert(model, "fp8", min_features=0)
    write("transformers_training", model.train(), IDS, labels=IDS, use_cache=False)

    model = llama()
    thinbit.fuse(model)
    thinbit.quantize(model, "fp8")
    generator = thinbit.Generator(model, kv_cache="fp8")
    store(
        "transformers_generator", {"generator": generator, "tokens": generator.generate([1, 2, 3], 8, stop_tokens=())}
    )


def with_diffusers():
    heads = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 16}
    text, timestep = torch.randn(1, 4, 16), torch.tensor([0.5])

    def optimized(model):
        thinbit.diffusion.optimize(model.eval(), "fp8", compile=False)
        return model

    model = diffusers.PixArtTransformer2DModel(
        sample_size=4, cross_attention_dim=16, caption_channels=16, use_additional_conditions=False, **heads
    )
    write("diffusers_pixart", optimized(model), torch.randn(1, 4, 4, 4), text, timestep)

    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    call = {"encoder_hidden_states": text, "pooled_projections": torch.randn(1, 16), "timestep": timestep}
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes, **heads
    )
    positions = {"img_ids": torch.rand(4, 3), "txt_ids": torch.zeros(4, 3)}
    write("diffusers_flux", optimized(model), torch.randn(1, 4, 16), **call, **positions)

    model = diffusers.SD3Transformer2DModel(
        sample_size=4, in_channels=4, out_channels=4, caption_projection_dim=16, pos_embed_max_size=4, **sizes, **heads
    )
    write("diffusers_other", optimized(model), torch.randn(1, 4, 4, 4), **call)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    plain_torch()
    with_transformers()
    with_diffusers()
