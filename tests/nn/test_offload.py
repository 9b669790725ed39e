import accelerate
import pytest
import torch
from accelerate.hooks import attach_align_device_hook, remove_hook_from_module
from support import batch_for, quantized_linear, tiny

import thinbit

CPU = torch.device("cpu")
WAYS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "own parameters": lambda model, _: attach_align_device_hook(model, CPU, offload=True),
    "some blocks": lambda model, folder: accelerate.dispatch_model(
        model,
        dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], "cpu")
        | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk"),
        main_device="cpu",
        offload_dir=folder,
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "int4:g32"), ("llama", "int8+int8"), ("llama", "nvfp4"), ("gpt_oss", "int4:g32")]
)
def test_an_offloaded_model_gives_the_same_output_and_comes_back(tmp_path, kind, scheme, way):
    model, batch = tiny(kind), batch_for(kind)
    thinbit.quantize(model, scheme)
    expected = model(**batch).logits
    WAYS[way](model, tmp_path)
    for _ in range(2):
        assert torch.equal(model(**batch).logits, expected)
        assert model.model.layers[1].self_attn.q_proj.codes.is_meta
    with pytest.raises(thinbit.ThinbitError):
        thinbit.save(model, tmp_path / "out")
    remove_hook_from_module(model, recurse=True)
    thinbit.save(model, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out")(**batch).logits, expected)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("scheme", "planned", "kernel"),
    [("fp8+fp8", None, "hopper_8bit"), ("fp8", None, "hopper_weight_only"), ("fp8", "reference", "reference")],
)
def test_a_hook_on_a_gpu_replaces_only_the_hosts_default_kernel(monkeypatch, offload, scheme, planned, kernel):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("thinbit.kernels.gemm.sm90.entries.missing_tool", lambda: None)
    monkeypatch.setattr("thinbit.kernels.probes.missing_tool", lambda: None)
    _, layer = quantized_linear(128, 64, scheme, torch.bfloat16, kernel=planned)
    weights = accelerate.utils.PrefixedDataset(layer.state_dict(), "")
    layer._hf_hook = accelerate.hooks.AlignDevicesHook("cuda:0", offload=offload, weights_map=weights)
    assert layer.header.route == ((None, kernel),)
