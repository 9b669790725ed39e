"""Tiny diffusers pipelines with seeded random weights, built without the network."""

import contextlib
import string

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

PROMPT = "a red fox in the snow"
VOCABULARY = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *string.ascii_lowercase, " "])}


def pixart(dtype=torch.float32):
    with _seeded():
        transformer = diffusers.PixArtTransformer2DModel(
            sample_size=16,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=24,
            cross_attention_dim=48,
            caption_channels=32,
            use_additional_conditions=False,
        )
        pipeline = diffusers.PixArtSigmaPipeline(
            tokenizer=_tokenizer(),
            text_encoder=_t5(),
            vae=_vae(),
            transformer=transformer,
            scheduler=diffusers.DPMSolverMultistepScheduler(),
        )
    return _finish(pipeline, dtype)


def flux(dtype=torch.float32):
    with _seeded():
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            guidance_embeds=True,
            axes_dims_rope=(4, 4, 8),
        )
        pipeline = diffusers.FluxPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            vae=_vae(),
            text_encoder=_clip(),
            tokenizer=_tokenizer(),
            text_encoder_2=_t5(),
            tokenizer_2=_tokenizer(),
            transformer=transformer,
        )
    return _finish(pipeline, dtype)


def other(dtype=torch.float32):
    """Stable Diffusion 3, whose transformer thinbit has no step of its own for."""
    with _seeded():
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            joint_attention_dim=64,
            caption_projection_dim=32,
            pooled_projection_dim=64,
        )
        pipeline = diffusers.StableDiffusion3Pipeline(
            transformer=transformer,
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            vae=_vae(),
            text_encoder=_clip(transformers.CLIPTextModelWithProjection),
            tokenizer=_tokenizer(),
            text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
            tokenizer_2=_tokenizer(),
            text_encoder_3=_t5(width=64),
            tokenizer_3=_tokenizer(),
        )
    return _finish(pipeline, dtype)


def wan():
    """Wan 2.2, whose second transformer takes the last steps."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    with _seeded():
        first, second = (diffusers.WanTransformer3DModel(**sizes, num_layers=1, rope_max_seq_len=32) for _ in range(2))
        vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.WanPipeline(_tokenizer(), _t5(), vae, scheduler, first, second, boundary_ratio=0.5)
    return _finish(pipeline, torch.float32)


def sana(dtype=torch.float32, device="cpu", head=16, side=8):
    """A transformer whose feed-forward is convolutions, and the arguments of one call."""
    with _seeded():
        model = diffusers.SanaTransformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=2,
            num_attention_heads=4,
            attention_head_dim=head,
            num_cross_attention_heads=4,
            cross_attention_head_dim=head,
            cross_attention_dim=4 * head,
            caption_channels=32,
        )
        step = {
            "hidden_states": torch.randn(2, 4, side, side),
            "encoder_hidden_states": torch.randn(2, 7, 32),
            "timestep": torch.tensor([500.0, 200.0]),
        }
    model = torch.nn.Module.to(model, device, dtype).eval()
    return model, {name: each.to(device, dtype) for name, each in step.items()}


def preset(name, dtype=torch.float32, device="cpu", head=16, **config):
    """The transformer of a preset of `bench diffusion`, with two narrow blocks of each kind."""
    from thinbit.bench.diffusion_models import build

    size, axes = (
        {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": head},
        (head // 4, head // 4, head // 2),
    )
    text = {"joint_attention_dim": 32}
    configs = {
        "flux-dev": size | text | {"num_single_layers": 2, "axes_dims_rope": axes},
        "flux2-klein": size | text | {"num_single_layers": 2, "axes_dims_rope": (head // 4,) * 4},
        "qwen-image": size | text | {"axes_dims_rope": axes},
        "z-image": {
            "dim": 3 * head,
            "n_layers": 2,
            "n_heads": 3,
            "n_kv_heads": 3,
            "cap_feat_dim": 32,
            "axes_dims": axes,
        },
        "sd3.5-large": size | text | {"num_layers": 3, "caption_projection_dim": 2 * head},
        "wan": size | {"ffn_dim": 64, "text_dim": 32},
        "hunyuan-video": size | {"num_single_layers": 2, "text_embed_dim": 32, "rope_axes_dim": axes},
        "ltx-video": size | {"cross_attention_dim": 2 * head, "caption_channels": 32},
    }
    return build(name, device, dtype, **configs[name] | config)


def call_options(pipeline):
    """What keeps a call of one of these pipelines small. PixArt would round the size up to a trained one."""
    options = {"num_inference_steps": 4, "height": 32, "width": 32, "max_sequence_length": 32}
    if isinstance(pipeline, diffusers.PixArtSigmaPipeline):
        options |= {"use_resolution_binning": False, "clean_caption": False}
    return options


def draw(pipeline, prompt=PROMPT, seed=0, **options):
    """The final latents. `options` go to the pipeline."""
    options = call_options(pipeline) | {"output_type": "latent"} | options
    return pipeline(prompt, generator=torch.Generator().manual_seed(seed), **options).images


@contextlib.contextmanager
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(0)
        yield


def _finish(pipeline, dtype):
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            # diffusers' own `to` warns of modules to keep in float32, even where there are none.
            torch.nn.Module.to(component, dtype).eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _tokenizer():
    """A token for each letter."""
    letters = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    letters.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=77
    )


def _t5(width=32):
    config = transformers.T5Config(
        vocab_size=len(VOCABULARY),
        d_model=width,
        d_kv=16,
        d_ff=64,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config)


def _clip(kind=None):
    config = transformers.CLIPTextConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        projection_dim=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=1,
    )
    return (kind or transformers.CLIPTextModel)(config)


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        shift_factor=0.1,
        mid_block_add_attention=False,
    )


def with_pairwise_mask(name, head=16):
    """A transformer that builds a mask of tokens x tokens in each block, and a call with 16 image tokens."""
    torch.manual_seed(0)
    visible = torch.arange(6) < torch.tensor([[3], [5]])
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": head, "in_channels": 4}
    axes = (head // 4, head // 4, head // 2)
    step = {"encoder_hidden_states": torch.randn(2, 6, 32), "timestep": torch.rand(2)}
    if name == "chroma":
        model = diffusers.ChromaTransformer2DModel(
            **sizes, num_single_layers=2, joint_attention_dim=32, axes_dims_rope=axes, approximator_hidden_dim=32
        )
        step |= {"hidden_states": torch.randn(2, 16, 4), "img_ids": torch.rand(16, 3), "txt_ids": torch.zeros(6, 3)}
        return model.eval(), step | {"attention_mask": torch.cat([visible, visible.new_ones(2, 16)], 1)}
    widths = dict.fromkeys(("text_embed_dim", "text_embed_2_dim", "image_embed_dim"), 32)
    model = diffusers.HunyuanVideo15Transformer3DModel(**sizes, **widths, num_refiner_layers=1, rope_axes_dim=axes)
    step |= {"hidden_states": torch.randn(2, 4, 1, 4, 4), "encoder_attention_mask": visible}
    step |= {"encoder_hidden_states_2": torch.randn(2, 2, 32), "encoder_attention_mask_2": visible.new_zeros(2, 2)}
    return model.eval(), step | {"image_embeds": torch.zeros(2, 2, 32)}
