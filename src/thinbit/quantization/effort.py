"""How hard calibration works. It imports no torch, since the command line lists the efforts in its help."""

from enum import StrEnum

from thinbit.errors import ThinbitError


class Effort(StrEnum):
    fast = "fast"
    normal = "normal"
    best = "best"


def checked_effort(effort: object, *, has_data: bool) -> Effort:
    """Of a Python call, which brings its own calibration data or none."""
    if effort is None:
        return Effort.normal if has_data else Effort.fast
    if not isinstance(effort, str) or effort not in list(Effort):
        raise ThinbitError(f"effort: expected 'fast', 'normal' or 'best', not {effort!r}.")
    if effort == Effort.fast and has_data:
        raise ThinbitError("effort: 'fast' does not calibrate, so it has no use for `calibration`. Leave one out.")
    if effort != Effort.fast and not has_data:
        raise ThinbitError(f"effort: '{effort}' calibrates, which takes data. Pass calibration=[...] too.")
    return Effort(effort)
