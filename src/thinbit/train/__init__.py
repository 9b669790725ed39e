"""Training in FP8 and MX formats, and finding the fastest way to train."""

from typing import TYPE_CHECKING

from thinbit.train.conversion import convert
from thinbit.train.optimizer import AdamW
from thinbit.train.sharding import shard

__all__ = ["AdamW", "convert", "shard", "tune"]

if TYPE_CHECKING:
    from thinbit.train.sweep.api import tune
else:

    def __getattr__(name: str) -> object:
        """`tune` is imported on first use, since a training script does not need what it imports."""
        if name != "tune":
            raise AttributeError(f"module 'thinbit.train' has no attribute '{name}'")
        from thinbit.train.sweep.api import tune

        return tune
