"""Diffusion transformers with random weights, and inputs like those that their pipelines give them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.diffusers import float32_modules
from thinbit.diffusion.images import STEPS
from thinbit.io.hub.classes import import_diffusers
from thinbit.measure.batches import same_random_numbers
from thinbit.measure.modes import switched

SIZE = 1024
LATENT_PIXELS, TOKEN_PIXELS = 8, 16
"""The side of the square of pixels that one latent, and one token, covers."""
Arguments = dict[str, Any]
Inputs = tuple[Arguments, Callable[[float], Arguments]]
"""The prompt's arguments, and a function from the noise level, 1 to 0, to a step's."""


@dataclass(frozen=True, kw_only=True)
class Canvas:
    """What is generated, and the tensors for it."""

    config: Any
    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator
    batch: int
    height: int
    width: int

    def sides(self, pixels: int) -> tuple[int, int]:
        return max(1, self.height // pixels), max(1, self.width // pixels)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def batched(self, *shape: int) -> Tensor:
        return self.random(self.batch, *shape)

    def each(self, value: float, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full((self.batch,), value, dtype=dtype, device=self.device)

    def mask(self, tokens: int, used: int) -> Tensor:
        return (torch.arange(tokens, device=self.device) < used).long().repeat(self.batch, 1)

    def grid(self, *sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device)


def _pixart(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(300, c.config.caption_channels),
        "encoder_attention_mask": c.mask(300, 300),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }
    shape = (c.config.in_channels, *c.sides(LATENT_PIXELS))
    return prompt, lambda noise: {"hidden_states": c.batched(*shape), "timestep": c.each(round(999 * noise))}


def _tokens(c: Canvas) -> Callable[[float], Arguments]:
    rows, columns = c.sides(TOKEN_PIXELS)
    shape = (rows * columns, c.config.in_channels)
    return lambda noise: {"hidden_states": c.batched(*shape), "timestep": c.each(noise, c.dtype)}


def _latents(c: Canvas, *frames: int) -> Callable[[float], Arguments]:
    shape = (c.config.in_channels, *frames, *c.sides(LATENT_PIXELS))
    return lambda noise: {"hidden_states": c.batched(*shape), "timestep": c.each(1000 * noise)}


def _flux(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(512, c.config.joint_attention_dim),
        "pooled_projections": c.batched(c.config.pooled_projection_dim),
        "guidance": c.each(3.5) if c.config.guidance_embeds else None,
        "img_ids": c.grid(1, *c.sides(TOKEN_PIXELS)).to(c.dtype),
        "txt_ids": torch.zeros(512, 3, dtype=c.dtype, device=c.device),
    }
    return prompt, _tokens(c)


def _flux2(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(512, c.config.joint_attention_dim),
        "guidance": c.each(4.0) if c.config.guidance_embeds else None,
        "img_ids": c.grid(1, *c.sides(TOKEN_PIXELS), 1).expand(c.batch, -1, -1),
        "txt_ids": c.grid(1, 1, 1, 512).expand(c.batch, -1, -1),
    }
    return prompt, _tokens(c)


def _qwen_image(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(128, c.config.joint_attention_dim),
        "img_shapes": [[(1, *c.sides(TOKEN_PIXELS))]] * c.batch,
    }
    return prompt, _tokens(c)


def _z_image(c: Canvas) -> Inputs:
    shape = (c.config.in_channels, 1, *c.sides(LATENT_PIXELS))
    prompt = {"cap_feats": list(c.batched(128, c.config.cap_feat_dim))}
    return prompt, lambda noise: {"x": list(c.batched(*shape)), "t": c.each(1 - noise)}


def _sd3(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(333, c.config.joint_attention_dim),
        "pooled_projections": c.batched(c.config.pooled_projection_dim),
    }
    return prompt, _latents(c)


def _wan(c: Canvas) -> Inputs:
    return {"encoder_hidden_states": c.batched(512, c.config.text_dim)}, _latents(c, 21)  # of 81 frames


def _hunyuan_video(c: Canvas) -> Inputs:
    prompt = {
        "encoder_hidden_states": c.batched(256, c.config.text_embed_dim),
        "encoder_attention_mask": c.mask(256, 64),
        "pooled_projections": c.batched(c.config.pooled_projection_dim),
        "guidance": c.each(6000.0, c.dtype),
    }
    return prompt, _latents(c, 16)  # of 61 frames


def _ltx_video(c: Canvas) -> Inputs:
    frames, (rows, columns) = 21, c.sides(32)  # of 161 frames
    prompt = {
        "encoder_hidden_states": c.batched(128, c.config.caption_channels),
        "encoder_attention_mask": c.mask(128, 64),
        "num_frames": frames,
        "height": rows,
        "width": columns,
        "rope_interpolation_scale": (8 / 25, 32, 32),
    }
    shape = (frames * rows * columns, c.config.in_channels)
    return prompt, lambda noise: {"hidden_states": c.batched(*shape), "timestep": c.each(1000 * noise)}


@dataclass(frozen=True)
class Preset:
    kind: str
    """diffusers' class."""
    config: Mapping[str, Any]
    inputs: Callable[[Canvas], Inputs]
    size: tuple[int, int] = (SIZE, SIZE)
    """Height and width, in pixels."""
    guided: bool = False
    """Whether guidance doubles the batch. The other pipelines call the transformer twice, or need no guidance."""


PIXART = {"sample_size": 128, "caption_channels": 4096, "interpolation_scale": 2, "use_additional_conditions": False}
KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
SD35_LARGE = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "pos_embed_max_size": 192}
WAN_1_3B = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
BUILT_IN = {
    "pixart-sigma": Preset("PixArtTransformer2DModel", PIXART, _pixart, guided=True),
    "flux-dev": Preset("FluxTransformer2DModel", {"guidance_embeds": True}, _flux),
    "flux2-klein": Preset("Flux2Transformer2DModel", KLEIN_4B | {"guidance_embeds": False}, _flux2),
    "qwen-image": Preset("QwenImageTransformer2DModel", {}, _qwen_image),
    "z-image": Preset("ZImageTransformer2DModel", {}, _z_image),
    "sd3.5-large": Preset("SD3Transformer2DModel", {**SD35_LARGE, "qk_norm": "rms_norm"}, _sd3, guided=True),
    "wan": Preset("WanTransformer3DModel", WAN_1_3B, _wan, size=(480, 832)),
    "hunyuan-video": Preset("HunyuanVideoTransformer3DModel", {}, _hunyuan_video, size=(544, 960)),
    "ltx-video": Preset("LTXVideoTransformer3DModel", {}, _ltx_video, size=(480, 704), guided=True),
}


def build(name: str, device: torch.device | str, dtype: torch.dtype, **config: Any) -> Any:
    """With diffusers' own initial weights, made on `device` in `dtype`. They are the same at every call."""
    preset = BUILT_IN[name]
    device = torch.empty(0, device=device).device
    constructor = getattr(import_diffusers(name), preset.kind)
    # FLUX in float32 would take 48 GB on its way to bfloat16.
    in_dtype = switched(torch.set_default_dtype, dtype, torch.get_default_dtype())
    with same_random_numbers(device if device.type == "cuda" else torch.device("cpu")), device, in_dtype:
        model = constructor(**{**preset.config, **config})
    kept = set(float32_modules(model))
    for place, tensor in (*model.named_parameters(), *model.named_buffers()):  # as `from_pretrained` leaves them
        wanted = torch.float32 if kept & set(place.split(".")) else dtype
        tensor.data = tensor.to(device, wanted if tensor.is_floating_point() else None)
    return model.eval().requires_grad_(False)


def image_steps(
    transformer: Any, batch_size: int, *, size: int | None = None, steps: int = STEPS, seed: int = 0
) -> list[dict[str, Any]]:
    """Each step's keyword arguments: the noise falls, the latents change, and the prompt's tensors are shared.

    `size` is the side of a square image or frame, in place of the preset's own size.
    """
    preset = next(each for each in BUILT_IN.values() if each.kind == type(transformer).__name__)
    height, width = (size, size) if size else preset.size
    canvas = Canvas(
        config=transformer.config,
        device=transformer.device,
        dtype=transformer.dtype,
        generator=torch.Generator().manual_seed(seed),
        batch=batch_size * (2 if preset.guided else 1),
        height=height,
        width=width,
    )
    prompt, step = preset.inputs(canvas)
    return [{**step(1 - index / steps), **prompt, "return_dict": False} for index in range(steps)]
