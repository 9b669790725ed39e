"""Which tensors of a transformers checkpoint make up which of the model's.

Files keep the names that a model was first published under, and most hold a tensor for each expert.
"""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from thinbit.errors import ThinbitError
from thinbit.nn.experts import QuantDenseExperts, QuantExperts, is_experts, layout_of

EXPERT = re.compile(r"(?<=\.)\d+(?=\.[^.]+\.weight$)")
SPLIT_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
COMPUTED = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.attn\.(masked_)?bias$")
"""Buffers that older versions of transformers stored."""
TRAINING_ONLY = r"\bmasked_spec_embed$"
"""Stands for masked audio frames in training, so fine-tuned checkpoints of the wav2vec 2.0 family lack it."""


class NotStreamable(ThinbitError):
    """A checkpoint cannot be read weight by weight, as when transformers rearranges a tensor while loading it."""


@dataclass(frozen=True)
class Pieces:
    keys: list[list[str]]
    """For each expert, the tensors whose rows follow one another."""
    stacked: bool
    """False if the one tensor is the model's as it is."""
    transposed: bool = False
    """The pieces are [out, in], and the model's stack has each expert as [in, out]."""


def place(model: Any, keys: Iterable[str], *, strict: bool = True) -> tuple[dict[str, Pieces], list[str]]:
    """The pieces of each tensor in the model's `state_dict`, and the keys that belong to none.

    Unless `strict`, tensors that transformers rearranges are left out.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    placed: dict[str, Pieces] = {}
    by_pattern: dict[str, dict[str, dict[int, str]]] = {}
    spare = []
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if key in state and name not in state:
            name, pattern = key, None
        if name not in state and (split := _split_expert(model, name, state)):
            name, parts, part, index = split
            by_pattern.setdefault(name, {each: {} for each in parts})[part][index] = key
        elif name not in state:
            spare.append(key)
        elif pattern is None:
            placed[name] = Pieces([[key]], stacked=False)
        else:
            converter, number = next(each for each in converters if pattern in each.source_patterns), EXPERT.search(key)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            if number is None or steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                if not strict:
                    continue
                raise NotStreamable(f"{key}: transformers rearranges this tensor as it loads it")
            found = by_pattern.setdefault(name, {each: {} for each in converter.source_patterns})
            found[pattern][int(number[0])] = key
    for name, found in by_pattern.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        transposed = is_experts(owner) and layout_of(owner).mixin is QuantDenseExperts
        placed[name] = Pieces(_by_expert(name, found, len(state[name])), stacked=True, transposed=transposed)
    return placed, spare


def is_mtp(key: str, config: Any) -> bool:
    """Whether a tensor is of a multi-token prediction head, which some families store as layers after the last."""
    text, layer = config.get_text_config(decoder=True), re.search(r"\blayers\.(\d+)\.", key)
    extra = getattr(text, "num_nextn_predict_layers", None) or 0
    return bool(
        re.search(r"\bmtp[._]", key) or (layer and extra and 0 <= int(layer[1]) - text.num_hidden_layers < extra)
    )


def can_split(experts: Any) -> bool:
    """Whether each expert of this module can be stored as three linear layers without biases."""
    if not is_experts(experts):
        return False
    layout = layout_of(experts)
    return layout.mixin is QuantDenseExperts or (
        layout.mixin is QuantExperts and not layout.transposed and not experts.has_bias
    )


def _split_expert(model: Any, name: str, state: Container[str]) -> tuple[str, list[str], str, int] | None:
    """For one expert's tensor in a model whose files usually hold all experts in one.

    Returns the name of that stack, its parts, this tensor's part, and the expert's number.
    """
    if (found := SPLIT_EXPERT.fullmatch(name)) is None:
        return None
    module, part = found[1], MIXTRAL_NAMES.get(found[3], found[3])
    stack, parts = ("down_proj", [part]) if part == "down_proj" else ("gate_up_proj", ["gate_proj", "up_proj"])
    if f"{module}.{stack}" not in state or not can_split(model.get_submodule(module)):
        return None
    return f"{module}.{stack}", parts, part, int(found[2])


def _by_expert(name: str, found: dict[str, dict[int, str]], count: int) -> list[list[str]]:
    advice = "Check that the config and the weights belong together."
    for pattern, keys in found.items():
        for index in sorted(keys.keys() ^ set(range(count))):
            if index in keys:
                raise ThinbitError(f"{keys[index]}: the config has only {count} experts. {advice}")
            example = next(iter(keys.values()), None)
            missing = EXPERT.sub(str(index), example) if example else f"{pattern} of {name}"
            raise ThinbitError(f"{missing}: the model needs this tensor, but the checkpoint lacks it. {advice}")
    return [[keys[index] for keys in found.values()] for index in range(count)]
