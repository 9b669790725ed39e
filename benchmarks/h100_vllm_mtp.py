"""The drafts of an MTP head beside vLLM's, on a small Qwen3.5 with random weights.

Usage: python benchmarks/h100_vllm_mtp.py [LAYER_TYPE...]

For each prompt, both give the model's first token and the three drafts after it. In bfloat16, a near tie may go
either way, and every later draft then differs. A wrong head agrees once in a thousand. The model has two layers,
the second with full attention. `linear_attention full_attention` takes vLLM a minute longer to compile.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from h100_vllm import ENVIRONMENT
from h100_vllm_exports import DELTA_NET, SIZES
from safetensors.torch import load_file, save_file

import thinbit

DEPTH, LEAST_AGREEMENT = 3, 0.8
PROMPTS = torch.randint(3, 1000, (40, 37), generator=torch.Generator().manual_seed(0)).tolist()


@torch.no_grad()
def write_checkpoint(folder: Path, layer_types: list[str]) -> None:
    text = transformers.AutoConfig.for_model("qwen3_5_text", **SIZES | DELTA_NET | {"layer_types": layer_types})
    text.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3_5Config(text_config=text.to_dict() | {"mtp_num_hidden_layers": 1}, vision_config=vision)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors, size = load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    block = {key.partition(".layers.1.")[2]: each for key, each in tensors.items() if ".layers.1." in key}
    tensors |= {f"mtp.layers.0.{key}": each for key, each in block.items()}
    tensors |= {
        f"mtp.{name}.weight": torch.empty(size) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    tensors["mtp.fc.weight"] = torch.empty(size, 2 * size)
    for key, each in tensors.items():
        if each.dim() == 2 or ("norm" in key and "linear_attn" not in key):
            tensors[key] = (torch.randn(each.shape) * (each.shape[1] ** -0.5 if each.dim() == 2 else 0.3)).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def in_thinbit(folder: Path) -> list[list[int]]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    generator: Any = thinbit.Generator(model, draft="mtp")
    generator._draft.depth = DEPTH
    scheduler, found = generator.scheduler(max_running=1, cache_tokens=256), []
    propose = scheduler._drafter.propose

    def record(sequences: list[Any]) -> list[list[int]]:
        drafts = propose(sequences)
        found.append([sequences[0].tokens[-1], *drafts[0]])
        return drafts

    scheduler._drafter.propose = record
    for count, prompt in enumerate(PROMPTS):
        scheduler.add(generator.request(prompt, DEPTH + 2, stop_tokens=()))
        while len(found) == count:
            scheduler.step()
        scheduler.close()
    return found


def in_vllm(folder: Path) -> list[list[int]]:
    from vllm import LLM, SamplingParams
    from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer

    calls, propose = [], SpecDecodeBaseProposer.propose

    def record(self: Any, *arguments: Any, **named: Any) -> Any:
        token = named["next_token_ids"].tolist()
        drafts = propose(self, *arguments, **named)
        calls.append([*token, *drafts[0].tolist()])
        return drafts

    SpecDecodeBaseProposer.propose = record
    options: dict[str, Any] = {"language_model_only": True, "gdn_prefill_backend": "triton", "async_scheduling": False}
    options |= {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 512, "enforce_eager": True}
    options |= {"gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": 256 << 20, "enable_prefix_caching": False}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": DEPTH}
    llm, found = LLM(str(folder), skip_tokenizer_init=True, **options), []
    sampling = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, detokenize=False)
    for prompt in PROMPTS:
        calls.clear()
        llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        found.append(calls[0])
    return found


def main(layer_types: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), layer_types)
        ours = in_thinbit(Path(folder))  # first, since vLLM replaces transformers' config classes
        pairs = list(zip(ours, in_vllm(Path(folder)), strict=True))
    for index in range(DEPTH + 1):
        count, pairs = len(pairs), [pair for pair in pairs if pair[0][index] == pair[1][index]]
        print(f"draft {index}" if index else "the model's token", f"is equal for {len(pairs)} of {count} prompts")
        if len(pairs) < LEAST_AGREEMENT * count:
            sys.exit("They differ.")


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT, VLLM_USE_V2_MODEL_RUNNER="0")
    main(sys.argv[1:] or ["full_attention"] * 2)
