"""Checkpoints as people have them, against the libraries that write or read them."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat.conversion.modes import quantized_layers
from qat.storage.pretrained import Pretrained
from tiny import same

UP = "model.layers.0.mlp.up_proj"


def rewritten(folder, edit, **config):
    net = tiny.model().bfloat16()
    net.save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    edit(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    described = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | config))


def test_shards_stay_in_their_dtypes(tmp_path):
    net = tiny.model().bfloat16()
    net.model.norm.weight.data = torch.randn(64)
    net.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    same(Pretrained(str(tmp_path)).open().state_dict(), net.state_dict())


@pytest.mark.parametrize(
    "key, block, config",
    [
        ("weight_scale", (128, 64), {}),
        ("weight_scale", (1, 64), {"quantization_config": {"quant_method": "fbgemm_fp8"}}),
        (
            "weight_scale_inv",
            (48, 48),
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 48]}},
        ),
    ],
    ids=["described elsewhere", "rows", "ragged blocks"],
)
def test_fp8_codes_are_scaled(key, block, config, tmp_path):
    torch.manual_seed(1)
    codes = (torch.randn(128, 64) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-128 // block[0]), -(-64 // block[1])) / 1000
    parts = {
        f"{UP}.weight": codes,
        f"{UP}.{key}": scales.squeeze() if scales.numel() == 1 else scales,
    }
    rewritten(
        tmp_path,
        lambda state: state.update(parts | {f"{UP}.input_scale": torch.ones(())}),
        **config,
    )
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    expected = codes.float() * torch.kron(scales, torch.ones(block))[:128, :64]
    same(Pretrained(str(tmp_path)).open().get_submodule(UP).weight.data, expected.bfloat16())


@pytest.mark.parametrize(
    "dtype, config, message",
    [
        (torch.float8_e4m3fn, {}, "codes that cannot be decoded"),
        (torch.uint8, {}, "codes that cannot be decoded"),
        (
            torch.bfloat16,
            {"quantization_config": {"quant_method": "awq"}},
            "quantized already, with awq",
        ),
    ],
)
def test_other_codes_are_never_taken_for_weights(dtype, config, message, tmp_path):
    rewritten(tmp_path, lambda s: s.update({f"{UP}.weight": s[f"{UP}.weight"].to(dtype)}), **config)
    with pytest.raises(ValueError, match=message):
        Pretrained(str(tmp_path)).open()


@pytest.mark.parametrize("desc", ["int4g32:bf16", "uint4g32:bf16", "nvfp4", "mxfp4", "fp8:bf16"])
def test_compressed_tensors(desc, tokenizer, tmp_path):
    net = tiny.model()
    qat.prepare(net, qat.LayerSpec(desc))
    qat.export(net, tmp_path, "compressed-tensors", tokenizer=tokenizer)
    opened = Pretrained(str(tmp_path)).open()
    for name, layer in quantized_layers(net).items():
        same(opened.get_submodule(name).weight.data, layer.rounded("weight", torch.bfloat16))
    assert not hasattr(opened.config, "quantization_config")


def test_mxfp4_experts(tmp_path):
    config = transformers.GptOssConfig(**tiny.CONFIGS["qwen3"] | {"num_local_experts": 4})
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    state, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    experts, inputs, outputs = state.pop(name).shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(118, 124, codes.shape[:3], dtype=torch.uint8)
    state |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = torch.cat((levels, -levels))[codes.long()] * 2.0 ** (scales[..., None].int() - 127)
    same(Pretrained(str(tmp_path)).open().get_parameter(name).float().data, expected.flatten(2).mT)


def test_an_adapter_is_merged_without_losing_small_updates(run_settings, tokenizer, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 1e-4)
    tuned.save_pretrained(tmp_path / "adapter")
    qat.train(**run_settings | {"model": str(tmp_path / "adapter")}, stages="rtn")
    same(qat.load(run_settings["output"]).state_dict(), tuned.merge_and_unload().state_dict())


def test_a_pickled_checkpoint(tmp_path):
    net = tiny.model()
    net.config.save_pretrained(tmp_path)
    torch.save(net.state_dict(), tmp_path / "pytorch_model.bin")
    same(tiny.logits(Pretrained(str(tmp_path)).open()), tiny.logits(net))


def test_random_weights_follow_their_seed_and_leave_the_random_state_alone(model_folder):
    source = Pretrained(str(model_folder))
    torch.manual_seed(3)
    expected = transformers.AutoModelForCausalLM.from_config(source.config)
    torch.manual_seed(4)
    state = torch.get_rng_state()
    source.randomise(3)
    same(source.open().state_dict(), expected.state_dict())
    same(torch.get_rng_state(), state)


def test_a_source_is_read_once_however_often_it_is_opened(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    source = Pretrained(str(tmp_path))
    first = source.open()
    for file in list(tmp_path.iterdir()):
        file.unlink()
    assert all(parameter.is_meta for parameter in source.meta_model().parameters())
    for old, new in zip(first.parameters(), source.open().parameters(), strict=True):
        assert old is not new and old.data_ptr() == new.data_ptr()
