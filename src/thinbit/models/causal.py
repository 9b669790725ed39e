"""Whether a model of transformers is a causal language model."""

import inspect
from typing import Any

from thinbit.models.families import is_vision_language


def is_causal(model: Any) -> bool:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    if is_vision_language(type(model)):
        return True
    config = model.config
    decodes = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes:  # the class serves both ways
        return False
    return bool(model.can_generate()) and type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def is_language_model(model: Any) -> bool:
    """A causal one, or one that also takes images or audio, and continues text alone as a causal one does."""
    kind, config = type(model), model.config
    multimodal = kind.__name__.endswith("ForConditionalGeneration") and config.get_text_config() is not config
    return is_causal(model) or (multimodal and model.can_generate() and runs_on_text(config, kind))


def runs_on_text(config: Any, kind: Any) -> bool:
    """Whether token ids are all that it needs. T5's encoder alone keeps the config of an encoder-decoder."""
    has_decoder = kind is None or "decoder_input_ids" in inspect.signature(kind.forward).parameters
    seq2seq = getattr(config, "is_encoder_decoder", False) and has_decoder
    return not seq2seq and getattr(kind, "main_input_name", "input_ids") == "input_ids"
