"""A tiny model of any causal type in transformers, and what must hold for it.

python tests/support/census.py [TYPE ...]
"""

import copy
import dataclasses
import sys
import tempfile
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import qat
import tiny
from qat.conversion.modes import in_float, quantized_layers
from qat.conversion.probing import check_quantizers_run
from qat.utils.batches import call

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_size embedding_dim dim "
    "word_embed_proj_dim attention_hidden_size lru_width input_embedding_size "
    "output_embedding_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "mamba_d_ssm hidden_size_global encoder_hidden_size",
    128: "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size feed_forward_size "
    "max_position_embeddings n_positions max_seq_len max_target_positions",
    32: "kv_lora_rank q_lora_rank o_lora_rank v_head_dim hidden_size_per_layer_input laurel_rank",
    16: "head_dim d_head dim_head kv_channels d_kv global_head_dim index_head_dim mamba_d_head "
    "mamba_head_dim linear_key_head_dim linear_value_head_dim qk_nope_head_dim qk_rope_head_dim "
    "mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size swa_head_dim",
    8: "rotary_dim mamba_n_heads mamba_num_heads index_topk",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts index_n_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# What the general rules get wrong for a type.
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SHARING = {"layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2, "head_dim": 16}
_GEMMA4 = _SHARING | {"global_head_dim": 32}
_INDEXED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXED |= {"indexer_budget": 8, "indexer_compress_ratio": 2, "hc_lowrank": 32}
_INKLING = {"unpadded_vocab_size": tiny.VOCABULARY, "rel_extent": 32}
_INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
_HYBRID = {"n_mamba_heads": 2, "layers_block_type": ["mamba", "hybrid"] * 2}
OWN = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"), {"head_dim": 16}),  # noqa: RUF024
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _GEMMA4),
    "cohere_compass_text": {
        "rope_parameters": {_FULL: {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma3n_text": _SHARING | {"intermediate_size": 128},
    **dict.fromkeys(("inkling2_text", "inkling2_loop_text"), _INKLING),
    **dict.fromkeys(("qwen4_exp_text", "qwen4_text"), _INDEXED),
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 4},
    "fuyu": {"patch_size": 4},
    "roc_bert": {"shape_vocab_size": 64, "shape_embed_dim": 32, "pronunciation_embed_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_hidden_size": 128},
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(cls, **own):
    """Each size that the class has is made small, and what it derives is left to it."""
    usual = vars(cls())
    known = {field.name: field.default for field in dataclasses.fields(cls)}
    given = {name: SIZES[name] for name in known.keys() & SIZES.keys()}
    given = {
        k: v
        for k, v in given.items()
        if isinstance(usual.get(k, usual.get(cls.attribute_map.get(k))), int)
    }
    if "qk_rope_head_dim" in given:
        given.pop("head_dim", None)
    for name in known:
        value = usual.get(name)
        if (
            name.endswith(("token_id", "_index"))
            and isinstance(value, int)
            and value >= tiny.VOCABULARY
        ):
            given[name] = 1 if name[:3] in ("pad", "bos", "eos") else tiny.VOCABULARY - 1
        elif "intermediate_size" in name and isinstance(value, int) and value > 128:
            given.setdefault(name, 64)
        elif isinstance(value, transformers.PreTrainedConfig) and name not in own:
            given[name] = small_config(type(value), **OWN.get(value.model_type, {}))
    return cls(**given | ({"is_decoder": True} if "is_decoder" in known else {}) | own)


def build(kind, **changes):
    cls, auto = transformers.CONFIG_MAPPING[kind], transformers.AutoModelForCausalLM
    config = small_config(cls, **OWN.get(kind, {}) | changes)
    with torch.device("meta"):
        largest = max(auto.from_config(copy.deepcopy(config)).parameters(), key=torch.numel)
    if largest.numel() > 2**21 or max(largest.shape) > 8192:
        raise ValueError(f"it still has a parameter of {tuple(largest.shape)}")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():  # no branch is silent, and no norm is the identity
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim == 1 else 0.05)
        if not logits(model).isfinite().all():
            raise ValueError("its logits are not finite")
    return model


def logits(model):
    return call(model, {"input_ids": tiny.ids() % 300}).logits


def examine(model):
    """Raises if a step fails. Returns the shares of the matrix weights that are quantized, and of
    those that were reshaped and that got more than plain rounding."""
    batches, teacher = [ids % 300 for ids in tiny.batches(1, 24)], copy.deepcopy(model)
    coverage = qat.prepare(model, qat.LayerSpec("int4g32")).coverage
    check_quantizers_run(model, batches[0])
    stacks = [
        (m, name, q) for m in quantized_layers(model).values() for name, q in m.quantizers().items()
    ]
    before = [getattr(layer, name).clone() for layer, name, _ in stacks]
    qat.reshape(model, batches)
    with torch.no_grad(), in_float(model):
        tiny.close(logits(model), logits(teacher), 1e-3)
    reshaped = sum(
        w.numel()
        for w, (m, n, _) in zip(before, stacks, strict=True)
        if not torch.equal(w, getattr(m, n))
    )
    qat.initialise(model, batches)
    fitted = sum(getattr(m, name).numel() for m, name, q in stacks if q.block_ranges is not None)

    qat.add_adapters(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    qat.lm_loss(model, batches[0][:2], teacher).backward()
    optimizer.step()
    qat.merge_adapters(model)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        qat.export(model, folder)
        tiny.close(logits(qat.load(folder)), logits(model))
    total = sum(weight.numel() for weight in before)
    return coverage, reshaped / total, fitted / total


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    built = passed = 0
    for kind in kinds:
        verdict = "not built"
        try:
            model = build(kind)
            built, verdict = built + 1, "FAILED"
            coverage, reshaped, fitted = examine(model)
            passed += fitted >= 0.95
            verdict = "ok" if fitted >= 0.95 else "partly"
            about = f"quantized {coverage:.0%}, reshaped {reshaped:.0%}, fitted {fitted:.0%}"
        except Exception as error:
            verdict = "refused" if verdict == "FAILED" and type(error) is ValueError else verdict
            about = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
        sys.stdout.write(f"{kind:28} {verdict:10} {about}\n")
        sys.stdout.flush()
    sys.stdout.write(f"{len(kinds)} types, {built} built, {passed} pass\n")


if __name__ == "__main__":
    main(sys.argv[1:] or TYPES)
