"""New values for a quantized weight, as when peft merges an adapter into it."""

import warnings

from torch import Tensor

from thinbit.errors import ThinbitError
from thinbit.formats.cutting import under_scales_of
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight, unfit

LOST = (
    "thinbit: a change to a quantized weight is smaller than its quantization error, so much of it is lost. Keep the "
    "adapter unmerged, or merge it into the float model and quantize that."
)


def requantize(old: Encoded, values: Tensor) -> Encoded:
    """On the old scales or on new ones, whichever loses less. A small change then leaves most codes as they are."""
    if values.shape != old.shape:
        raise ThinbitError(f"weight: has shape {old.shape}, so it cannot take values of shape {tuple(values.shape)}.")
    if fault := unfit(values):
        raise ThinbitError(f"weight: its new value {fault}. The layer is unchanged.")
    values = values.detach()
    if old.spec.format.element is None:
        values = values.to(old.parts["codes"].dtype)
    candidates = (under_scales_of(old, values, sparse=old.spec.sparse), encode_weight(values, old.spec, search=True))
    errors = [float(candidate.decode().sub_(values).norm()) for candidate in candidates]
    if min(errors) > float(old.decode(values.dtype).float().sub_(values).norm()) / 2 > 0:
        warnings.warn(LOST, stacklevel=1)
    return candidates[errors[1] < errors[0]]
