"""How much text each effort takes."""

from typing import NamedTuple

from thinbit.quantization.effort import Effort

__all__ = ["ENCODER_TEXT", "GIVEN_TEXT", "OWN_TEXT", "Amount", "Effort"]


class Amount(NamedTuple):
    """Numbers of sequences, and a language model's tokens in each."""

    evaluation: int
    calibration: int
    length: int = 0


GIVEN_TEXT = {Effort.fast: Amount(24, 0, 128), Effort.normal: Amount(32, 64, 256), Effort.best: Amount(48, 256, 512)}
OWN_TEXT = {Effort.fast: Amount(24, 0, 128), Effort.normal: Amount(24, 24, 128), Effort.best: Amount(32, 128, 256)}
"""Smaller, because generating a token costs more than calibrating on it."""
ENCODER_TEXT = {Effort.fast: Amount(64, 0), Effort.normal: Amount(64, 256), Effort.best: Amount(128, 2048)}
