"""Faster denoising steps for the transformers of diffusers."""

from thinbit.diffusion.api import optimize

__all__ = ["optimize"]
