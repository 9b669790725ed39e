"""A model's config in llama.cpp's terms. What llama.cpp would compute in another way is refused."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gguf import Keys
from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.io.checkpoint.exporting import outline_of
from thinbit.io.hub import huggingface
from thinbit.models.decoder import Decoder, DenseFFN, Experts, UnsupportedError
from thinbit.models.reading import read_decoder

Metadata = dict[str, Any]
"""A key may hold `{arch}`."""
OTHER_FORMAT = "Choose another format."


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's."""
    interleaved_rope: bool = False
    """It rotates neighbours, where transformers rotates a head's halves. It also takes a factor for each frequency."""
    biases: bool = False
    """It takes a bias on every layer of a block, and not only on q/k/v."""
    activation: str = "silu"


LLAMA = Architecture("llama", interleaved_rope=True, biases=True)
GEMMA3 = Architecture("gemma3", activation="gelu_pytorch_tanh")
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": LLAMA,
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe"),
    "gemma3_text": GEMMA3,
    "granite": Architecture("granite", interleaved_rope=True, biases=True),
    "granitemoe": Architecture("granitemoe", interleaved_rope=True, biases=True),
}
"""By the `model_type` of the text model's config."""
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
GEMMA3_27B_BLOCKS = 62


class Description:
    """What llama.cpp must know of a model, besides its weights and its tokenizer."""

    def __init__(self, model: Any) -> None:
        if not huggingface.is_pretrained(model):
            raise ThinbitError(
                f"format: GGUF holds language models of transformers, not a {type(model).__name__}. Merge any adapter "
                "with merge_and_unload(), or leave the format out."
            )
        self.config = model.config.get_text_config()
        if self.config.model_type not in ARCHITECTURES:
            raise ThinbitError(
                f"format: thinbit writes GGUF for {', '.join(ARCHITECTURES)}, and this model is "
                f"{self.config.model_type}. {OTHER_FORMAT}"
            )
        self.architecture = ARCHITECTURES[self.config.model_type]
        self.outline = outline_of(model).eval()
        try:
            self.decoder: Decoder = read_decoder(self.outline)
        except UnsupportedError as error:
            raise ThinbitError(f"format: GGUF cannot hold this model, since {error}. {OTHER_FORMAT}") from None
        self.notes: list[str] = []
        self.rope_factors: Tensor | None = None
        """What each of RoPE's frequencies is divided by."""
        self.query_factor = 1.0
        """Goes into the queries' norm, where llama.cpp has no key for the scale of the attention scores."""
        self._check_layers()
        self.metadata = self._sizes() | self._ffn() | self._rope()
        self.metadata |= self._gemma3() if self.architecture is GEMMA3 else self._without_windows()
        if self.architecture.name.startswith("granite"):
            self.metadata |= self._granite()

    def _refusal(self, field: str, value: object) -> ThinbitError:
        return ThinbitError(
            f"config: {field} is {value!r}, which llama.cpp's {self.architecture.name} does not take. {OTHER_FORMAT}"
        )

    def _check_layers(self) -> None:
        attention = self.decoder.attentions[0]
        if attention.out.bias is not None and not self.architecture.biases:
            raise self._refusal("attention_bias", True)
        if self.architecture.name == "qwen2" and attention.heads * attention.head_size != self.config.hidden_size:
            raise self._refusal("head_dim", attention.head_size)
        field = "hidden_activation" if self.architecture is GEMMA3 else "hidden_act"
        if (activation := getattr(self.config, field)) != self.architecture.activation:
            raise self._refusal(field, activation)

    def _sizes(self) -> Metadata:
        attention = self.decoder.attentions[0]
        return {
            Keys.LLM.BLOCK_COUNT: len(self.decoder.blocks),
            Keys.LLM.CONTEXT_LENGTH: self.config.max_position_embeddings,
            Keys.LLM.EMBEDDING_LENGTH: self.config.hidden_size,
            Keys.LLM.VOCAB_SIZE: self.decoder.head.out_features,
            Keys.Attention.HEAD_COUNT: attention.heads,
            Keys.Attention.HEAD_COUNT_KV: attention.kv_heads,
            Keys.Attention.KEY_LENGTH: attention.head_size,
            Keys.Attention.VALUE_LENGTH: attention.head_size,
            Keys.Attention.LAYERNORM_RMS_EPS: float(self.decoder.norm.epsilon),
            Keys.Rope.DIMENSION_COUNT: attention.rotary_size,
        }

    def _ffn(self) -> Metadata:
        metadata = {Keys.LLM.FEED_FORWARD_LENGTH: self.config.intermediate_size}
        dense = [index for index, block in enumerate(self.decoder.blocks) if isinstance(block.ffn, DenseFFN)]
        if dense and self.architecture.name.endswith("moe"):
            raise self._refusal("the list of layers without experts (mlp_only_layers, decoder_sparse_step)", dense)
        if not isinstance(experts := self.decoder.blocks[0].ffn, Experts):
            return metadata
        if not experts.normalized:
            raise self._refusal("norm_topk_prob", False)
        return metadata | {
            Keys.LLM.EXPERT_COUNT: experts.router.out_features,
            Keys.LLM.EXPERT_USED_COUNT: experts.top_k,
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: experts.inner_size,
        }

    def _rope(self) -> Metadata:
        rope = self.config.rope_parameters.get("full_attention") or self.config.rope_parameters
        if "rope_type" not in rope:  # a Gemma 3 whose layers all have a window
            rope = rope["sliding_attention"]
        kind = rope["rope_type"]
        metadata: Metadata = {Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
        if kind in ("default", "dynamic"):  # the latter changes only past the context length
            return metadata
        if kind == "llama3" and self.architecture.interleaved_rope:
            size = self.decoder.attentions[0].rotary_size
            plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
            self.rope_factors = plain / type(self.decoder.rope.module)(self.config).get_buffer("inv_freq")
            return metadata
        if kind not in ("linear", "yarn") or not rope.get("factor"):
            raise self._refusal("rope_type", kind)
        metadata |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
        if kind == "yarn":
            for field, default in YARN_DEFAULTS.items():
                if rope.get(field) not in (None, default):
                    raise self._refusal(f"YaRN's {field}", rope[field])
            metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
        return metadata

    def _without_windows(self) -> Metadata:
        windows = [attention.window for attention in self.decoder.attentions if attention.window]
        if not windows or min(windows) >= self.config.max_position_embeddings:
            return {}
        self.notes.append(
            f"llama.cpp's {self.architecture.name} has no sliding_window, so the file's context length is one window: "
            f"{min(windows)} tokens."
        )
        return {Keys.LLM.CONTEXT_LENGTH: min(windows)}

    def _gemma3(self) -> Metadata:
        attentions, config = self.decoder.attentions, self.config
        first = attentions[0]
        size = config.hidden_size // first.heads if len(attentions) == GEMMA3_27B_BLOCKS else first.head_size
        self.query_factor = first.scale * math.sqrt(size)
        metadata: Metadata = {}
        if self.decoder.logit_cap:
            metadata[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = float(self.decoder.logit_cap)
        full = [attention.window is None for attention in attentions]
        if all(full):
            return metadata
        period = [*full, True].index(True) + 1
        if full != [(index + 1) % period == 0 for index in range(len(full))]:
            raise self._refusal("layer_types", config.layer_types)
        rope = config.rope_parameters["sliding_attention"]
        if rope["rope_type"] != "default":
            raise self._refusal("the sliding layers' rope_type", rope["rope_type"])
        return metadata | {
            Keys.Attention.SLIDING_WINDOW: first.window,
            Keys.Attention.SLIDING_WINDOW_PATTERN: period,
            Keys.Rope.FREQ_BASE_SWA: float(rope["rope_theta"]),
        }

    def _granite(self) -> Metadata:
        return {
            Keys.LLM.EMBEDDING_SCALE: float(self.decoder.embedding_factor),
            Keys.LLM.RESIDUAL_SCALE: float(self.decoder.blocks[0].residual_factor),
            Keys.LLM.LOGIT_SCALE: float(self.decoder.logit_divisor),
            Keys.Attention.SCALE: float(self.decoder.attentions[0].scale),
        }
