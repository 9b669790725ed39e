"""Whether a model of transformers is a causal language model."""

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
