"""`ThinbitConfig`, and the quantizer that transformers finds for it.

This module is imported from inside transformers' own import, so the work is in `from_pretrained`, imported later.
"""

import importlib
from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from thinbit.compat.transformers import LoadingHooks
from thinbit.errors import ThinbitError

METHOD = "thinbit"


class ThinbitConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`: quantizes each layer as it is loaded.

    Args:
        scheme: One scheme such as "fp8+fp8", or a `Plan`.
        skip: Whole dotted names or globs of modules to leave as they are, with everything inside them.
    """

    def __init__(self, scheme: Any, *, skip: Iterable[str] | str = ()) -> None:
        from thinbit.formats.schemes import parse
        from thinbit.nn.plan import Plan

        self.quant_method: Any = METHOD
        self.scheme: Plan | str | None = scheme if isinstance(scheme, Plan) else str(parse(scheme))
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A saved layer describes itself, so a checkpoint's config need not name a scheme."""
        config = cls(config_dict.get("scheme") or "float", skip=config_dict.get("skip") or ())
        config.scheme = config_dict.get("scheme")
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        named = {"scheme": self.scheme, "skip": list(self.skip)} if isinstance(self.scheme, str) else {}
        return {"quant_method": METHOD, **named}


class ThinbitQuantizer(LoadingHooks, HfQuantizer):
    quantization_config: ThinbitConfig
    device_map: Any = None
    loading: Any = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """transformers calls it again once it has turned "auto" into a map."""
        self.device_map = kwargs.get("device_map")
        if isinstance(self.device_map, dict) and "disk" in self.device_map.values():
            raise ThinbitError(
                "device_map: from_pretrained cannot leave thinbit's layers on disk. Load the model into memory, then "
                "call accelerate.disk_offload or accelerate.dispatch_model."
            )

    def before_weights(self, model: Any, options: dict[str, Any]) -> None:
        self.loading = importlib.import_module("thinbit.io.from_pretrained").begin(self, model, options)

    def after_weights(self) -> None:
        self.loading.end()
        self.loading = None

    def to_float(self, model: Any) -> None:
        """For transformers' own `model.dequantize()`."""
        importlib.import_module("thinbit.nn.dequantize").to_float(model)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self.loading is not None and param_name in self.loading.waiting

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        size: float = self.loading.element_size(param_name, param) if self.loading else param.element_size()
        return size

    def get_quantize_ops(self) -> Any:
        return self.loading

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


if METHOD not in AUTO_QUANTIZER_MAPPING:
    register_quantization_config(METHOD)(ThinbitConfig)
    register_quantizer(METHOD)(ThinbitQuantizer)
