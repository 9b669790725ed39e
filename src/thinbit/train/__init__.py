"""Training in FP8 and MX formats, and finding the fastest way to train."""

import importlib
from typing import TYPE_CHECKING

from thinbit.train.conversion import convert
from thinbit.train.sharding import shard

__all__ = ["convert", "shard", "tune"]

if TYPE_CHECKING:
    from thinbit.train.sweep.api import tune
else:

    def __getattr__(name: str) -> object:
        """The tuner is built on this package, so it is imported on first use."""
        if name != "tune":
            raise AttributeError(f"module 'thinbit.train' has no attribute '{name}'")
        return importlib.import_module("thinbit.train.sweep.api").tune
