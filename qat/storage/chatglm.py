"""ChatGLM 2 and 3 checkpoints as transformers' native GLM, so that none of their code runs."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.storage.checkpoint_files import read_stored
from qat.utils.files import PathLike

_NAMES = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.output_layer.": "lm_head.",
    "self_attention.dense.": "self_attn.o_proj.",
    "mlp.dense_h_to_4h.": "mlp.gate_up_proj.",
    "mlp.dense_4h_to_h.": "mlp.down_proj.",
}
# The native model has no counterpart for other values of these.
_REQUIRED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "quantization_bit": 0,
    "pre_seq_len": None,
}


def load_chatglm(name_or_folder: PathLike, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Open a ChatGLM 2 or 3 checkpoint as transformers' native GLM, without running its code.

    Args:
        name_or_folder: Its name on the hub, or its folder.
        dtype: The dtype of the weights.

    Returns:
        A `GlmForCausalLM`, in eval mode.

    Raises:
        ValueError: It is no such checkpoint, or has a setting that the native model lacks.
    """
    from huggingface_hub import snapshot_download
    from transformers import GlmConfig, GlmForCausalLM

    folder = Path(name_or_folder)
    for pattern in () if folder.is_dir() else ("*.safetensors", "pytorch_model*.bin"):
        wanted = ["config.json", "*.index.json", pattern]
        folder = Path(snapshot_download(str(name_or_folder), allow_patterns=wanted))
        if any(folder.glob(pattern)):
            break
    config = GlmConfig(**native_settings(json.loads((folder / "config.json").read_bytes())))
    queries, keys = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )

    state: dict[str, Tensor] = {}
    for name, tensor in _read_weights(folder).items():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        if fused := re.fullmatch(r"(.*)self_attention\.query_key_value\.(\w+)", name):
            for role, part in zip("qkv", tensor.split([queries, keys, keys]), strict=True):
                state[f"{fused[1]}self_attn.{role}_proj.{fused[2]}"] = part.clone()
        elif not name.endswith("inv_freq"):
            state[name] = tensor
    model, found = GlmForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if odd := [*found["missing_keys"], *found["unexpected_keys"]]:
        raise ValueError(f"{folder} does not have ChatGLM's tensors; the first to differ: {odd[0]}")
    result: nn.Module = model.eval()
    return result


def native_settings(old: dict[str, Any]) -> dict[str, Any]:
    if old.get("model_type") != "chatglm" or "ffn_hidden_size" not in old:
        raise ValueError("this is not a ChatGLM 2 or 3 checkpoint")
    for key, value in _REQUIRED.items():
        if old.get(key, value) != value:
            raise ValueError(f"a ChatGLM checkpoint with {key}={old[key]} cannot be converted")
    heads, grouped = old["num_attention_heads"], old.get("multi_query_attention")
    rotary = {"rope_theta": 10000.0 * old.get("rope_ratio", 1), "partial_rotary_factor": 0.5}
    if old.get("rope_ratio", 1) != 1 and "chatglm2" in old.get("_name_or_path", "").lower():
        # ChatGLM2 divides the positions by this ratio; ChatGLM3 multiplies the base.
        raise ValueError("ChatGLM2's long-context checkpoints (rope_ratio) cannot be converted")
    return {
        "vocab_size": old["padded_vocab_size"],
        "hidden_size": old["hidden_size"],
        "intermediate_size": old["ffn_hidden_size"],
        "num_hidden_layers": old["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": old["multi_query_group_num"] if grouped else heads,
        "head_dim": old["kv_channels"],
        "max_position_embeddings": old["seq_length"],
        "rms_norm_eps": old["layernorm_epsilon"],
        "attention_bias": old.get("add_qkv_bias", False),
        "rope_parameters": {"rope_type": "default", **rotary},
        "pad_token_id": old.get("pad_token_id"),
        "eos_token_id": old.get("eos_token_id", 2),
    }


def _read_weights(folder: Path) -> dict[str, Tensor]:
    tensors = read_stored(folder)
    if not tensors:
        raise ValueError(f"{folder} holds no weights")
    return tensors
