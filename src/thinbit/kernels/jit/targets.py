"""Which architecture NVRTC compiles for, also where the card is newer than it is."""

import functools

import torch

from thinbit.measure import cards
from thinbit.measure.cards import Capability

JETSONS = ((8, 7), (10, 1))
"""Their code runs on no other card."""


def architecture_of(device: torch.device) -> str:
    """For `compiler.cubin`."""
    own = torch.cuda.get_device_capability(device)
    target = cards.name_of(_nearest_known(own) or own)
    if other := cards.emulated(device):
        return f"{target} as {cards.name_of(other)}"
    return "sm_90a" if own == cards.HOPPER else target


def unknown_card() -> str | None:
    """Why NVRTC cannot compile for one of this machine's cards. The kernels refuse those before Ampere anyway."""
    for own in map(torch.cuda.get_device_capability, range(torch.cuda.device_count())):
        if own >= cards.OLDEST and _nearest_known(own) is None:
            return f"needs an NVRTC that knows {cards.name_of(own)}: install a PyTorch for a newer CUDA"
    return None


def substitution(device: torch.device) -> str | None:
    """A note for a card that gets an older one's code."""
    own = torch.cuda.get_device_capability(device)
    if (nearest := _nearest_known(own)) in (own, None):
        return None
    assert nearest is not None
    return f"compiled for {cards.name_of(nearest)}, since this NVRTC does not know {cards.name_of(own)}"


def _nearest_known(own: Capability) -> Capability | None:
    """A cubin also runs on the later minor versions of its architecture."""
    earlier = (each for each in _known() if each[0] == own[0] and each <= own)
    return max((each for each in earlier if each == own or each not in JETSONS), default=None)


@functools.cache
def _known() -> list[Capability]:
    from cuda.bindings import nvrtc

    return [divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1]]
