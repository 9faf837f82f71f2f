"""Opens ChatGLM 2 and 3 checkpoints as transformers' native GLM, so none of their code runs."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.storage.checkpoint_files import read_stored
from qat.utils.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NATIVE_NAMES = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.output_layer.": "lm_head.",
    "self_attention.dense.": "self_attn.o_proj.",
    "mlp.dense_h_to_4h.": "mlp.gate_up_proj.",
    "mlp.dense_4h_to_h.": "mlp.down_proj.",
}
_FUSED_QKV = re.compile(r"(?P<block>.*)self_attention\.query_key_value\.(?P<parameter>\w+)")
# The native model has no counterpart for other values of these.
_REQUIRED_SETTINGS = {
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
    from transformers import GlmConfig, GlmForCausalLM

    folder = Path(name_or_folder)
    if not folder.is_dir():
        folder = _download(str(name_or_folder))
    config = GlmConfig(**native_settings(json.loads((folder / "config.json").read_bytes())))
    stored = read_stored(folder)
    if not stored:
        raise ValueError(f"{folder} holds no weights")
    model, outcome = GlmForCausalLM.from_pretrained(
        None,
        config=config,
        state_dict=_native_state(stored, config),
        dtype=dtype,
        output_loading_info=True,
    )
    unmatched = [*outcome["missing_keys"], *outcome["unexpected_keys"]]
    if unmatched:
        raise ValueError(
            f"{folder} does not have ChatGLM's tensors; the first to differ: {unmatched[0]}"
        )
    result: nn.Module = model.eval()
    return result


def native_settings(chatglm: dict[str, Any]) -> dict[str, Any]:
    """Translate the contents of ChatGLM's `config.json` to the arguments of `GlmConfig`."""
    if chatglm.get("model_type") != "chatglm" or "ffn_hidden_size" not in chatglm:
        raise ValueError("this is not a ChatGLM 2 or 3 checkpoint")
    for key, value in _REQUIRED_SETTINGS.items():
        if chatglm.get(key, value) != value:
            raise ValueError(f"a ChatGLM checkpoint with {key}={chatglm[key]} cannot be converted")
    rope_ratio = chatglm.get("rope_ratio", 1)
    if rope_ratio != 1 and "chatglm2" in chatglm.get("_name_or_path", "").lower():
        # ChatGLM2 divides the positions by this ratio; ChatGLM3 multiplies the base.
        raise ValueError("ChatGLM2's long-context checkpoints (rope_ratio) cannot be converted")
    kv_heads = chatglm["num_attention_heads"]
    if chatglm.get("multi_query_attention"):
        kv_heads = chatglm["multi_query_group_num"]
    return {
        "vocab_size": chatglm["padded_vocab_size"],
        "hidden_size": chatglm["hidden_size"],
        "intermediate_size": chatglm["ffn_hidden_size"],
        "num_hidden_layers": chatglm["num_layers"],
        "num_attention_heads": chatglm["num_attention_heads"],
        "num_key_value_heads": kv_heads,
        "head_dim": chatglm["kv_channels"],
        "max_position_embeddings": chatglm["seq_length"],
        "rms_norm_eps": chatglm["layernorm_epsilon"],
        "attention_bias": chatglm.get("add_qkv_bias", False),
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0 * rope_ratio,
            "partial_rotary_factor": 0.5,
        },
        "pad_token_id": chatglm.get("pad_token_id"),
        "eos_token_id": chatglm.get("eos_token_id", 2),
    }


def _download(name: str) -> Path:
    """Download the config and the weights. Pickled ones come only if there are no safetensors."""
    from huggingface_hub import snapshot_download

    for weight_files in ("*.safetensors", "pytorch_model*.bin"):
        patterns = ["config.json", "*.index.json", weight_files]
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if any(folder.glob(weight_files)):
            break
    return folder


def _native_state(stored: dict[str, Tensor], config: "PreTrainedConfig") -> dict[str, Tensor]:
    """Give the tensors their native names, and split each fused QKV projection in three."""
    query_rows = config.num_attention_heads * config.head_dim
    kv_rows = config.num_key_value_heads * config.head_dim
    state = {}
    for name, tensor in stored.items():
        for old, new in _NATIVE_NAMES.items():
            name = name.replace(old, new)
        fused = _FUSED_QKV.fullmatch(name)
        if fused:
            parts = tensor.split([query_rows, kv_rows, kv_rows])
            for role, part in zip("qkv", parts, strict=True):
                state[f"{fused['block']}self_attn.{role}_proj.{fused['parameter']}"] = part.clone()
        elif not name.endswith("inv_freq"):
            state[name] = tensor
    return state
