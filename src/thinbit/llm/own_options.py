"""A call of transformers' `generate`, as arguments of `Generator.generate`.

transformers has by then turned its options into logits processors and stopping criteria, so those are what is read.
Each `UnsupportedError` names the option that the fused loop cannot honour.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.transformers import CACHE_NAMES, Decoding
from thinbit.llm.prompts import NOT_FROM_A_PROCESSOR
from thinbit.models.decoder import UnsupportedError

WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
"""What the sampler's kernel does, in its order. Each value names the warper's attribute and the argument."""
MINIMUM_LENGTHS = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")
ROW_BY_ROW = {
    *WARPERS,
    *("SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor", "NoRepeatNGramLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "InfNanRemoveLogitsProcessor", "LogitNormalization"),
    *("TopHLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"),
}
"""Processors whose result for a row depends neither on its place in the batch nor on the length of its padding."""
READ_BY_GENERATE = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "mm_encoder_outputs"}
READ_BY_GENERATE |= {"tokenizer", "assistant_tokenizer"}
NEEDS_OWN_FORWARD = ("inputs_embeds", "position_ids", "mm_encoder_outputs")


def kind_of(value: object) -> str:
    """The name of one of transformers' own classes. A subclass may do anything, and has none."""
    return type(value).__name__ if type(value).__module__.startswith("transformers.generation.") else ""


def check_call(model: Any, call: Decoding, given: Mapping[str, Any]) -> None:
    """`given` are the keyword arguments of `generate`."""
    config = call.config
    prepare = vars(model).get("prepare_inputs_for_generation")
    if prepare and getattr(prepare, "__func__", None) is not type(model).prepare_inputs_for_generation:
        raise UnsupportedError("its prepare_inputs_for_generation is replaced, as by prompt tuning")
    if call.synced:
        raise UnsupportedError("the call has synced_gpus")
    if call.has_users_cache:
        raise UnsupportedError("the call has a cache of its own (past_key_values)")
    for name in NEEDS_OWN_FORWARD:
        if given.get(name) is not None:
            raise UnsupportedError(f"the call has {name}")
    if any(word in (config.cache_implementation or "") for word in ("quantized", "offloaded")):
        raise UnsupportedError(f"cache_implementation is {config.cache_implementation!r}")
    for name in ("output_attentions", "output_hidden_states"):
        if config.return_dict_in_generate and getattr(config, name):
            raise UnsupportedError(f"the call has {name}")
    mask = call.model_inputs.get("attention_mask")
    if mask is not None and (mask.shape != call.ids.shape or (mask[:, :-1].bool() > mask[:, 1:].bool()).any()):
        raise UnsupportedError("attention_mask has padding elsewhere than on the left")


def new_tokens(call: Decoding) -> int:
    limits = [each.max_length for each in call.criteria if kind_of(each) == "MaxLengthCriteria"]
    if not limits:
        raise UnsupportedError("the call has neither max_new_tokens nor max_length")
    return max(1, int(min(limits)) - call.ids.shape[1])


def model_inputs(call: Decoding, given: Mapping[str, Any]) -> dict[str, Any]:
    """The mask, and what else a processor gave, such as `pixel_values`."""
    inputs = {name: x for name, x in call.model_inputs.items() if name not in READ_BY_GENERATE and x is not None}
    inputs = {name: x for name, x in inputs.items() if not (name.startswith("output_") and isinstance(x, bool))}
    if call.model_inputs.get("mm_encoder_outputs"):  # transformers has replaced the pixels with their encoding
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        inputs |= {name: x for name, x in tensors.items() if name not in (*READ_BY_GENERATE, "inputs", "input_ids")}
    return inputs | {"attention_mask": call.model_inputs.get("attention_mask")}


def check_inputs(model: Any, inputs: Mapping[str, Any]) -> None:
    """Beside the mask, the loop takes only the tensors that a vision-language model's processor gives."""
    names = inputs.keys() - {"attention_mask"}
    if names and model.config.get_text_config() is not model.config:
        known = inspect.signature(model.forward).parameters.keys() - NOT_FROM_A_PROCESSOR
        names = {name for name in names if name not in known or not isinstance(inputs[name], Tensor)}
    if names:
        raise UnsupportedError(f"the call has {min(names)}")


def sampling_arguments(
    call: Decoding, new_tokens: int, record: Callable[[Tensor, Tensor], None] | None
) -> dict[str, Any]:
    """`record` gets each step's logits and scores, so every processor then runs in torch."""
    rest = list(call.processors)
    arguments: dict[str, Any] = {"temperature": 0.0}
    if call.config.do_sample:  # `torch.manual_seed` makes it repeatable
        arguments = {"temperature": 1.0, "seed": int(torch.randint(2**62, (), device="cpu"))}
    if record is None:
        if call.config.do_sample:
            arguments |= _take_warpers(rest)
        penalizes = rest and kind_of(rest[0]) == "RepetitionPenaltyLogitsProcessor"
        if penalizes and rest[0].penalty == call.config.repetition_penalty:
            arguments["repetition_penalty"] = rest.pop(0).penalty
        if rest and all(_minimum_length(call, each) >= new_tokens for each in rest):
            arguments["logit_bias"] = {token: -math.inf for each in rest for token in each.eos_token_id.tolist()}
            rest = []
    if rest or record:
        arguments["logits_processor"] = _processor(call, rest, record)
    return arguments


def greedy_minimum(call: Decoding, ends: set[int]) -> int:
    """The least count of new tokens, if that is all that sets the call apart from plain greedy search. Otherwise 0."""
    if call.config.do_sample or any(kind_of(each) not in MINIMUM_LENGTHS for each in call.processors):
        return 0
    lengths = [_minimum_length(call, each) for each in call.processors]
    return max([0, *lengths]) if all({*each.eos_token_id.tolist()} == ends for each in call.processors) else 0


def _take_warpers(processors: list[Any]) -> dict[str, Any]:
    taken = {}
    for kind, name in reversed(WARPERS.items()):
        last = processors[-1] if processors else None
        if kind_of(last) == kind and _is_plain(last) and getattr(last, name) > 0:
            taken[name] = getattr(processors.pop(), name)
    return taken


def _is_plain(warper: Any) -> bool:
    return getattr(warper, "min_tokens_to_keep", 1) == 1 and getattr(warper, "filter_value", -math.inf) == -math.inf


def _minimum_length(call: Decoding, processor: Any) -> int:
    """The count of new tokens for which it forbids the end tokens. 0 for any other processor."""
    if kind_of(processor) not in MINIMUM_LENGTHS:
        return 0
    total = getattr(processor, "min_length", None) or processor.prompt_length_to_skip + processor.min_new_tokens
    return int(total) - call.ids.shape[1]


def _processor(
    call: Decoding, processors: list[Any], record: Callable[[Tensor, Tensor], None] | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """The fused loop calls a processor with one row at a time, without its padding."""
    mask = call.model_inputs.get("attention_mask")
    padded = mask is not None and not mask.all()
    if padded or len(call.ids) > 1:
        if record:
            raise UnsupportedError("output_scores and output_logits need a single prompt, without padding")
        for each in processors:
            if kind_of(each) not in ROW_BY_ROW and (padded or kind_of(each) not in MINIMUM_LENGTHS):
                name = getattr(each, "__name__", type(each).__name__)
                raise UnsupportedError(f"the logits processor {name} needs a single prompt, without padding")
    chain, device = type(call.processors)(processors), call.ids.device

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        raw = logits.to(device, torch.float32, copy=True)
        scores: Tensor = chain(ids.to(device), raw)
        if record:
            record(raw, scores)
        return scores.to(logits.device)

    return process
