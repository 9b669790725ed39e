"""Opens thinbit's exports in real vLLM, and compares the log-probabilities of a prompt's tokens with thinbit's own.

Usage: python benchmarks/h100_vllm_exports.py FOLDER [PATTERN] [MODEL]   written for vLLM 0.26

It runs the cases whose name FAMILY/SCHEME matches the regular expression PATTERN. MODEL adds a real model as "real".
Errors are medians over the tokens, from the same quantized weights in float32 with float activations. So thinbit's own
error is what rounding explains, and a case passes if vLLM's is at most LIMIT times that. "float" is the error of the
model that was not quantized, for scale.

Without humming-kernels, set VLLM_TEST_FORCE_FP8_MARLIN=1 and VLLM_DISABLED_KERNELS=HummingFP8ScaledMMLinearKernel.
"""

import copy
import json
import multiprocessing.connection
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from h100_vllm import ENVIRONMENT

import thinbit
from thinbit.io.checkpoint.vllm import FOR_EXPERTS, FOR_LINEAR
from thinbit.nn.plan import Layer
from thinbit.recipes.quantize import QuantizeJob, quantize

LIMIT = 2.0
DEVICE = "cuda"
PROCESSES = 14
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ROUTING = {"num_experts_per_tok": 2}
WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAMILIES = {
    "llama": {},
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": ROUTING | {"num_experts": 8, "moe_intermediate_size": 256},
    "gemma3_text": WINDOW | {"tie_word_embeddings": True, "query_pre_attn_scalar": 64},
    "gpt_oss": ROUTING | WINDOW | {"num_local_experts": 8, "max_position_embeddings": 131072},
    "granitemoe": ROUTING | {"num_local_experts": 8, "attention_multiplier": 0.125},
}
MIXED = dict.fromkeys(("q_proj", "k_proj", "v_proj", "in_proj_qkv", "in_proj_z"), "fp8+fp8")
MIXED |= dict.fromkeys(("gate_proj", "up_proj", "experts"), "int4:g64:sym") | {
    "down_proj": "int8+int8",
    "o_proj": "mxfp4",
}
FOR_REAL = ("int4:g64", "int4:g64:sym", "int8", "int8+int8", "fp8", "fp8+fp8", "nvfp4", "mxfp4", "mixed")


def schemes_of(family: str) -> tuple[str, ...]:
    if family == "gpt_oss":
        return ("mxfp4",)
    return (*(FOR_EXPERTS if "moe" in family else FOR_LINEAR), "mixed")


@torch.no_grad()
def save_random(family: str, folder: Path) -> None:
    """Its weights are large enough that every layer shows in the logits."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    kind: Any = transformers.AutoModelForCausalLM
    if family == "qwen3_5_text":  # vLLM 0.26 takes it only inside its vision-language model
        config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
        config = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision)
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.shape[-2] > 1:
            parameter.normal_(0, SIZES["hidden_size"] ** -0.5).mul_(torch.rand(()) / 2 + 0.75)
    model.save_pretrained(folder)


def mixed_plan(model: Any) -> thinbit.Plan:
    schemes = {layer.name: MIXED.get(layer.name.rpartition(".")[2]) for layer in thinbit.Plan.of(model)}
    return thinbit.Plan(tuple(Layer(name=name, scheme=scheme) for name, scheme in schemes.items() if scheme))


@torch.no_grad()
def log_probabilities(model: Any, ids: torch.Tensor) -> torch.Tensor:
    logits = model.to(DEVICE)(input_ids=ids.to(DEVICE)).logits[:, :-1].float().cpu()
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def in_vllm(folder: Path, ids: torch.Tensor, family: str) -> torch.Tensor:
    from vllm import LLM, SamplingParams

    options = {"language_model_only": True, "gdn_prefill_backend": "triton"} if family == "qwen3_5_text" else {}
    options |= {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 512, "enforce_eager": True}
    options |= {"gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": 256 << 20, "enable_prefix_caching": False}
    llm = LLM(str(folder), skip_tokenizer_init=True, **options)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": row} for row in ids.tolist()], sampling, use_tqdm=False)
    pairs = [zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True) for output in outputs]
    return torch.tensor([[found[token].logprob for found, token in row] for row in pairs])


def compare(family: str, scheme: str, source: Path, out: Path) -> dict[str, Any]:
    float_model = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    float_model = float_model.from_pretrained(source, dtype=torch.float32)
    wanted: dict[str, Any] = {"scheme": scheme}
    if scheme == "mixed":
        wanted = {"plan": out.with_suffix(".json")}
        mixed_plan(float_model).save(wanted["plan"])
    saved = quantize(QuantizeJob(model=str(source), out=out, server="vllm", device=DEVICE, **wanted))
    ids = torch.randint(3, 1000, (4, 96), generator=torch.Generator().manual_seed(0))
    if family == "real":
        text = (Path(__file__).parents[1] / "docs/autoquant.md").read_text()
        ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(text).input_ids[:384]).view(4, 96)
    ours = thinbit.load(out)
    exact = copy.deepcopy(ours).float()
    thinbit.dequantize(exact)
    expected = log_probabilities(exact, ids)
    found = {"thinbit": log_probabilities(ours, ids), "float": log_probabilities(float_model, ids)}
    found["vLLM"] = in_vllm(out, ids, family)
    errors = {name: round(float((values - expected).abs().median()), 5) for name, values in found.items()}
    quantized = sum(layer.scheme != "float" for layer in saved.plan)
    return {"passed": errors["vLLM"] <= LIMIT * errors["thinbit"], **errors, "quantized layers": quantized}


def run(family: str, scheme: str, source: Path, folder: Path) -> str:
    """In a process of its own, with vLLM's output in a log."""
    out = folder / f"{family}-{re.sub(r'[:+]', '_', scheme)}"
    with out.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        try:
            result = compare(family, scheme, source, out)
        except Exception as error:
            traceback.print_exc()
            result = {"passed": False, "error": repr(error)[:200]}
    return f"{family}/{scheme} {json.dumps(result)}"


def report(*case: Any) -> None:
    torch.set_num_threads(1)  # a fork has no thread pool, and threads that load weights would race to make one
    stdout = os.dup(1)
    os.write(stdout, f"{run(*case)}\n".encode())
    os._exit(0)  # vLLM's threads would keep the process alive


def main(folder: Path, pattern: str = "", real: str | None = None) -> None:
    import vllm.v1.worker.gpu_worker  # noqa: F401 (once, for all the forks)

    folder.mkdir(parents=True, exist_ok=True)
    cases = [(family, scheme, folder / family) for family in FAMILIES for scheme in schemes_of(family)]
    cases += [("real", scheme, Path(real)) for scheme in FOR_REAL if real]
    cases = [case for case in cases if re.search(pattern, "/".join(case[:2]))]
    for family in {case[0] for case in cases} & FAMILIES.keys():
        save_random(family, folder / family)
    running: list[Any] = []
    for case in cases:
        if len(running) >= PROCESSES:
            multiprocessing.connection.wait([process.sentinel for process in running])
            running = [process for process in running if process.is_alive()]
        running.append(multiprocessing.get_context("fork").Process(target=report, args=(*case, folder)))
        running[-1].start()
    for process in running:
        process.join()
    print(len(cases), "cases. One without a line above has crashed.")


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT, PYTORCH_NVML_BASED_CUDA_CHECK="1")  # so that the forks can start CUDA
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), *sys.argv[2:])
