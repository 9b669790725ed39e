"""Models, oracles and a scripted stopwatch that several test files share."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import thinbit
from thinbit.nn.layers import Quantized, QuantLinear, Stored

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The usual relative error of a product on Gaussian data, with some room.
SCHEMES = {
    "int8": 0.015,
    "int8:tensor": 0.02,
    "int8:g32": 0.015,
    "int8+int8": 0.02,
    "int8:tensor+int8:tensor": 0.03,
    "int4": 0.14,
    "int4:g32": 0.12,
    "int4:g64:sym": 0.14,
    "int4:g64:f32": 0.13,
    "int4:row": 0.15,
    "int4+fp8": 0.15,
    "fp8": 0.04,
    "fp8_e5m2": 0.08,
    "fp8+fp8": 0.06,
    "fp8+fp8:fast": 0.06,
    "fp8+fp8_e5m2:acc32": 0.09,
    "fp8:tensor+fp8:tensor": 0.06,
    "fp8:block+fp8:block": 0.06,
    "mxfp8": 0.04,
    "mxfp8_e5m2:floor": 0.08,
    "mxfp8+mxfp8": 0.06,
    "mxfp6": 0.05,
    "mxfp6_e3m2": 0.08,
    "mxfp4": 0.16,
    "mxfp4+mxfp4": 0.23,
    "nvfp4": 0.14,
    "nvfp4+nvfp4": 0.19,
    "float+int8": 0.015,
    "float:2of4": 0.46,
    "fp8:2of4+fp8": 0.46,
    "int4:g32:2of4": 0.48,
}
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss"]
DENSE_SCHEMES = [scheme for scheme in SCHEMES if "2of4" not in scheme]


def relative(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def quantized_linear(inputs, outputs, scheme, dtype=torch.float32, *, bias=True, kernel=None, device="cpu"):
    """A float layer and its quantized twin, which runs `kernel` at every row count if one is named."""
    plain = nn.Linear(inputs, outputs, bias=bias, dtype=dtype, device=device).requires_grad_(False)
    plain.weight.normal_(0, inputs**-0.5)
    layer = nn.Linear(inputs, outputs, bias=bias, dtype=dtype, device=device).requires_grad_(False)
    layer.load_state_dict(plain.state_dict())
    quantize_with(layer, scheme, kernel)
    return plain, layer


def quantize_with(layer, scheme, kernel):
    from thinbit.nn.plan import Layer

    route = ((None, kernel),) if kernel else ()
    plan = thinbit.quantize(layer, thinbit.Plan((Layer(name="", scheme=scheme, kernels=route),)))
    assert not kernel or plan[""].kernels == route, plan


def as_multiplied(layer, x):
    """x, rounded to the layer's activations. A card without FP8 leaves those in float."""
    from thinbit.formats.encoding import encode_activations

    scheme, in_float = layer.header.scheme, any(name.endswith("_no_fp8") for _, name in layer.header.route)
    return encode_activations(x, scheme.activations).decode() if scheme.dynamic and not in_float else x


def assert_is_product(y, layer, x, *, precision):
    """Element by element against float64 arithmetic on the rounded operands.

    `precision` is the relative error of one rounding inside the kernel. Independent roundings of the terms add up
    to about `precision` times their Euclidean norm.
    """
    weight, rows = layer.encoded().decode().double(), as_multiplied(layer, x.reshape(-1, x.shape[-1])).double()
    product, bias = rows @ weight.T, 0 if layer.bias is None else layer.bias.double()
    spread = (rows.square() @ weight.square().T).sqrt()
    allowed = precision * (4 * spread + 2 * product.abs()) + torch.finfo(x.dtype).eps * (product + bias).abs() + 1e-7
    assert y.dtype == x.dtype and y.shape == (*x.shape[:-1], len(weight))
    excess = (y.reshape(product.shape).double() - product - bias).abs() / allowed
    assert (excess <= 1).all(), f"{int((~(excess <= 1)).sum())} elements are wrong, by up to {float(excess.max())}x"


def decoded_twin(float_model, model):
    """Gives a float copy the values of the quantized model's weights, so that transformers' own code computes."""
    with torch.no_grad():
        for name, parameter in float_model.named_parameters():
            path, _, attribute = name.rpartition(".")
            values = getattr(model.get_submodule(path), attribute).clone()
            parameter.copy_(
                values.T if type(float_model.get_submodule(path)).__name__ == "Conv1D" and values.dim() == 2 else values
            )
    return float_model


def on_reference_kernels(model):
    """So that no kernel's own rounding hides a difference."""
    for module in model.modules():
        if isinstance(module, Quantized):
            stored = Stored.of(module.encoded(), module.header.scheme, model.dtype, ((None, "reference"),))
            module.hold(stored, model.dtype, owner=True)
    return model


def mlp(*sizes, dtype=torch.float32):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, dtype=dtype), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def tiny(kind, **overrides):
    """A small random transformers model, with weights large enough that a wrong layer shows in the output."""
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    common = {"vocab_size": 320, "initializer_range": 0.1}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    mixture = sizes | common | ends | {"num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
    model, settings = {
        "llama": (hf.LlamaForCausalLM, sizes | common | ends | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
        "qwen3_moe": (hf.Qwen3MoeForCausalLM, mixture | {"num_experts": 6, "moe_intermediate_size": 32}),
        "mixtral": (hf.MixtralForCausalLM, mixture | {"num_local_experts": 6}),
        "gpt_oss": (hf.GptOssForCausalLM, mixture | {"num_local_experts": 6}),
        "llama4": (hf.Llama4ForCausalLM, mixture | {"num_local_experts": 4, "intermediate_size_mlp": 96}),
        "jetmoe": (hf.JetMoeForCausalLM, sizes | common | ends | {"num_key_value_heads": 2, "kv_channels": 16}),
        "gpt2": (hf.GPT2LMHeadModel, common | ends | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}),
        "gemma": (hf.GemmaForCausalLM, sizes | common | ends | {"num_key_value_heads": 2, "head_dim": 16}),
        "falcon": (hf.FalconForCausalLM, sizes | common | ends),
        "bart": (hf.BartForCausalLM, {"vocab_size": 320, "d_model": 64, "decoder_layers": 1, "scale_embedding": True}),
        "bert": (hf.BertModel, sizes | common),
        "vit": (hf.ViTForImageClassification, sizes | {"image_size": 16, "patch_size": 8, "initializer_range": 0.1}),
        "t5": (
            hf.T5ForConditionalGeneration,
            {
                "vocab_size": 320,
                "d_model": 64,
                "d_kv": 16,
                "d_ff": 96,
                "num_layers": 2,
                "num_heads": 4,
                "decoder_start_token_id": 0,
            },
        ),
    }[kind]
    return model(model.config_class(**settings | overrides)).eval()


def batch_for(kind, size=2):
    if kind == "vit":
        return {"pixel_values": torch.randn(size, 3, 16, 16)}
    ids = torch.randint(1, 256, (size, 12))
    return {"input_ids": ids, "decoder_input_ids": ids.flip(1)} if kind == "t5" else {"input_ids": ids}


def save_with_tokenizer(model, folder):
    """Saves a model with a tokenizer whose tokens are bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def snapshot(model):
    """Everything that a failed call must leave as it was."""
    modules = [
        (
            name,
            type(module),
            module.training,
            list(module._parameters),
            list(module._buffers),
            sorted(vars(module)),
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ]
    tensors = {
        name: (tensor.dtype, tensor.requires_grad, tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        for name, tensor in model.named_parameters(remove_duplicate=False)
    }
    return modules, tensors, len(list(model.parameters()))


def python(code, *arguments, env=None, timeout=300):
    """Runs code in a fresh interpreter that can import this file, and returns what it printed."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores
        env = {"OMP_NUM_THREADS": "1", **(env or os.environ)}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


class ScriptedTimes:
    """Replaces the clock under autoquant, so that its decisions do not depend on this machine's speed."""

    def __init__(self, monkeypatch):
        self.relative = {"float": 1.0, "int8": 0.5, "int8+int8": 0.45, "int4:g32": 0.3, "int4:g128": 0.25}
        self.whole_model = lambda schemes: sum(self.relative.get(scheme, 2.0) for scheme in schemes)
        self.timed = []
        monkeypatch.setattr("thinbit.autotune.stopwatch.microseconds", self.microseconds)
        monkeypatch.setattr("thinbit.autotune.experts_bench.microseconds", self.experts_microseconds)
        monkeypatch.setattr("thinbit.autotune.stopwatch.copies_for_cold_cache", lambda *_: 1)
        monkeypatch.setattr("thinbit.autotune.verify.benchmark", self.benchmark)

    def experts_microseconds(self, calls, device, beside=None):
        layer = calls[0].func.__self__
        scheme = str(layer.up.header.scheme) if hasattr(layer, "up") else "float"
        self.timed.append((tuple(calls[0].args[0].shape), "experts", scheme))
        return 1e5 * self.relative.get(scheme, 2.0)

    def microseconds(self, calls, device, beside=None):
        layer, x = (calls[0].func, *calls[0].args)[-2:]
        kernel = layer.header.route[0][1] if isinstance(layer, QuantLinear) else "torch"
        self.timed.append((tuple(x.shape), layer.out_features, scheme_of(layer), kernel))
        slow = kernel in ("decoded", "reference")
        return (
            layer.in_features
            * layer.out_features
            * self.relative.get(scheme_of(layer), 2.0)
            * (self.slowdown if slow else 1)
        )

    slowdown = 1.2
    """Of the portable kernels. It is mild, so that the tests mean the same on a CPU that lacks the fast ones."""

    def benchmark(self, call, setups, device, *, allowed, limit):
        samples = {}
        for name, setup in setups.items():
            seen = []

            def note(module, args, seen=seen):
                if hasattr(module, "in_features") or hasattr(module, "nf"):
                    seen.append(scheme_of(module))
                elif hasattr(module, "has_gate"):
                    seen.append(str(module.up.header.scheme) if hasattr(module, "up") else "float")

            with setup(), nn.modules.module.register_module_forward_pre_hook(note):
                call()
            samples[name] = [self.whole_model(seen) or 1.0] * 3
        return samples


def scheme_of(layer):
    return str(layer.header.scheme) if isinstance(layer, QuantLinear) else "float"
