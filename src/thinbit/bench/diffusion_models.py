"""Diffusion transformers with random weights, and inputs like those that their pipelines give them."""

from typing import Any

import torch
from torch import Tensor

from thinbit.diffusion.images import STEPS
from thinbit.io.hub.classes import import_diffusers
from thinbit.measure.batches import same_random_numbers
from thinbit.measure.modes import switched

BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "pixart-sigma": (
        "PixArtTransformer2DModel",
        {"sample_size": 128, "caption_channels": 4096, "interpolation_scale": 2, "use_additional_conditions": False},
    ),
    "flux-dev": ("FluxTransformer2DModel", {"guidance_embeds": True}),
}
SIZE = 1024
PIXART_TEXT_TOKENS, FLUX_TEXT_TOKENS = 300, 512
LATENT_PIXELS, TOKEN_PIXELS = 8, 16
"""The side of the square of pixels that one latent, and one token, covers."""


def build(name: str, device: torch.device | str, dtype: torch.dtype) -> Any:
    """With diffusers' own initial weights, made on `device` in `dtype`. They are the same at every call."""
    kind, config = BUILT_IN[name]
    device = torch.empty(0, device=device).device
    constructor = getattr(import_diffusers(name), kind)
    # FLUX in float32 would take 48 GB on its way to bfloat16.
    in_dtype = switched(torch.set_default_dtype, dtype, torch.get_default_dtype())
    with same_random_numbers(device if device.type == "cuda" else torch.device("cpu")), device, in_dtype:
        model = constructor(**config)
    # For the buffers. diffusers' own `to` warns of modules to keep in float32, even where there are none.
    return torch.nn.Module.to(model, device, dtype).eval().requires_grad_(False)


def image_steps(
    transformer: Any, batch_size: int, *, size: int = SIZE, steps: int = STEPS, seed: int = 0
) -> list[dict[str, Any]]:
    """Each step's keyword arguments: the timestep falls, the latents change, and the prompt's tensors are shared."""
    config, device, dtype = transformer.config, transformer.device, transformer.dtype
    generator = torch.Generator().manual_seed(seed)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    noises = [1 - step / steps for step in range(steps)]
    if type(transformer).__name__ == "PixArtTransformer2DModel":
        batch, side = 2 * batch_size, size // LATENT_PIXELS  # guidance doubles the batch
        shape: tuple[int, ...] = (batch, config.in_channels, side, side)
        timesteps = [torch.full((batch,), round(999 * noise), device=device) for noise in noises]
        prompt = {
            "encoder_hidden_states": random(batch, PIXART_TEXT_TOKENS, config.caption_channels),
            "encoder_attention_mask": torch.ones(batch, PIXART_TEXT_TOKENS, dtype=torch.int64, device=device),
            "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
        }
    else:
        side = size // TOKEN_PIXELS
        shape = (batch_size, side * side, config.in_channels)
        timesteps = [torch.full((batch_size,), noise, dtype=dtype, device=device) for noise in noises]
        places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
        prompt = {
            "encoder_hidden_states": random(batch_size, FLUX_TEXT_TOKENS, config.joint_attention_dim),
            "pooled_projections": random(batch_size, config.pooled_projection_dim),
            "guidance": torch.full((batch_size,), 3.5, device=device) if config.guidance_embeds else None,
            "img_ids": places.to(device, dtype),
            "txt_ids": torch.zeros(FLUX_TEXT_TOKENS, 3, dtype=dtype, device=device),
        }
    return [
        {"hidden_states": random(*shape), "timestep": timestep, **prompt, "return_dict": False}
        for timestep in timesteps
    ]
