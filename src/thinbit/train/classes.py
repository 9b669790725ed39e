"""Pickles of converted models name this module."""

from thinbit.nn.classes import _new

__all__ = ["_new"]
