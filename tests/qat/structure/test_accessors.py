"""A block rebuilt from the accessors' tensors alone gives the block's output."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import qat
import tiny
from tiny import close

ACTIVATIONS = {"bloom": "tanh", "gemma2": "tanh", "gpt2": "tanh", "gpt_neo": "tanh"}


def normalise(x, norm):
    if norm is None:
        return x
    parts = x.unflatten(-1, (-1, len(norm.weight)))
    parts = parts - parts.mean(-1, keepdim=True) * norm.centered
    parts = parts * (parts.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return (parts if norm.bias is None else parts + norm.bias).flatten(-2)


def rotate(x, kind):
    width = x.shape[-1] // 2 if kind == "glm" else x.shape[-1]
    angles = torch.arange(x.shape[-2])[:, None] * 10000 ** -(torch.arange(0, width, 2) / width)
    first, second = (slice(0, width, 2), slice(1, width, 2))
    if kind != "glm":
        first, second = slice(width // 2), slice(width // 2, None)
    out = x.clone()
    out[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    out[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return out


def rebuilt(block, x, causal=True):
    a, m, norms, sizes = block.attention(), block.mlp(), block.layer_norm(), block.hidden_heads()
    kind = block.family.name

    def attend(x):
        parts = ((a.query, a.query_norm), (a.key, a.key_norm), (a.value, None))
        q, k, v = (
            normalise(F.linear(x, *affine), norm)
            .unflatten(-1, (-1, sizes.head_dim))
            .transpose(1, 2)
            for affine, norm in parts
        )
        if block.family.rotary:
            q, k = rotate(q, kind), rotate(k, kind)
        k, v = (t.repeat_interleave(sizes.heads // sizes.kv_heads, 1) for t in (k, v))
        scores = q @ k.mT * a.scale
        scores = scores if a.softcap is None else a.softcap * (scores / a.softcap).tanh()
        back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        if block.family.alibi:
            scores = scores - 0.25 ** torch.arange(1, 5)[:, None, None] * back
        if causal:
            scores = scores.masked_fill((back < 0) | (back >= (a.window or 10**6)), -torch.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *a.output)

    def feed(x):
        up, approximate = F.linear(x, *m.up), ACTIVATIONS.get(kind, "none")
        if m.gate is None:
            return F.linear(F.gelu(up, approximate=approximate), *m.down)
        gate = F.linear(x, *m.gate)
        gate = F.gelu(gate, approximate="tanh") if kind == "gemma2" else F.silu(gate)
        return F.linear(gate * up, *m.down)

    for f, norm, after in (
        (attend, norms.attention, norms.after_attention),
        (feed, norms.mlp, norms.after_mlp),
    ):
        if norms.placement == "post":
            x = normalise(x + f(x), norm)
        elif norms.placement == "branch":
            x = x + normalise(f(x), norm)
        else:
            x = x + normalise(f(normalise(x, norm)), after)
    return x


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_transformers_families(kind):
    net, seen = tiny.model(kind, attn_implementation="eager"), []
    for block in qat.blocks(net):
        block.module.register_forward_hook(lambda _, args, out: seen.append((args[0], out)))
    tiny.logits(net)
    assert len(seen) == 2
    for block, (x, y) in zip(qat.blocks(net), seen, strict=True):
        close(rebuilt(block, x, "bert" not in kind), y[0] if isinstance(y, tuple) else y)


class ParallelTransformerLayer(nn.Module):
    """A stand-in with the names and layouts of Megatron-LM's older layers."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(32), nn.LayerNorm(32)
        attention = nn.ModuleDict(
            {"query_key_value": nn.Linear(32, 96), "dense": nn.Linear(32, 32)}
        )
        attention.num_attention_heads_per_partition = 4
        self.add_module(name, attention)
        self.mlp = nn.ModuleDict(
            {"dense_h_to_4h": nn.Linear(32, 128), "dense_4h_to_h": nn.Linear(128, 32)}
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        attention = getattr(self, self.name)
        mixed = attention.query_key_value(self.input_layernorm(x))
        if self.name == "self_attention":
            parts = mixed.unflatten(-1, (4, 24)).chunk(3, -1)
        else:
            parts = mixed.unflatten(-1, (3, 4, 8)).unbind(2)
        mixed = F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), is_causal=True)
        x = x + attention.dense(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.dense_4h_to_h(
            F.gelu(self.mlp.dense_h_to_4h(self.post_attention_layernorm(x)))
        )


@pytest.mark.parametrize("name", ["attention", "self_attention"])
def test_megatron_lm(name):
    torch.manual_seed(0)
    net, x = nn.Sequential(ParallelTransformerLayer(name)), torch.randn(2, 6, 32)
    close(rebuilt(qat.blocks(net)[0], x), net(x))
    assert len(qat.prepare(net, qat.Plan([("@attention_*", "w8a8")])).changed) == 2
    original = copy.deepcopy(net)
    assert len(qat.fuse(net).changed) == 2
    close(net(x), original(x))
    close(tiny.gradients(net, net(x)), tiny.gradients(original, original(x)))


def test_megatron_core(tmp_path):
    core = pytest.importorskip("megatron.core")
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, TransformerLayer

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        core.parallel_state.initialize_model_parallel()
        sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
        config = TransformerConfig(
            num_layers=1, use_cpu_initialization=True, init_method_std=0.3, **sizes
        )
        layer = TransformerLayer(config, get_gpt_layer_local_spec().submodules).eval()
        (block,), x = qat.blocks(layer), torch.randn(6, 2, 32)
        assert block.hidden_heads() == (32, 4, 2, 8)
        theirs = layer.self_attention.get_query_key_value_tensors(x)
        for affine, expected in zip(block.attention()[:3], theirs, strict=True):
            close(F.linear(x, *affine), expected.flatten(2))
        output, bias = layer.mlp(x)
        close(F.linear(F.gelu(F.linear(x, *block.mlp().up)), *block.mlp().down), output + bias)
    finally:
        core.parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def test_chatglm_checkpoints_convert(tmp_path):
    # Far from the defaults, so that a setting which is not carried over shows in the logits.
    rotary = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    native, state = tiny.model("glm", rms_norm_eps=0.1, rope_parameters=rotary), {}
    for name, tensor in native.state_dict().items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:
            tensor = torch.cat(
                [native.state_dict()[name.replace("q_proj", f"{r}_proj")] for r in "qkv"]
            )
        for ours, theirs in {
            "model.embed_tokens": "transformer.embedding.word_embeddings",
            "model.layers": "transformer.encoder.layers",
            "model.norm": "transformer.encoder.final_layernorm",
            "lm_head": "transformer.output_layer",
            "self_attn.q_proj": "self_attention.query_key_value",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        }.items():
            name = name.replace(ours, theirs)
        state[name] = tensor
    save_file(
        state | {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)},
        tmp_path / "model.safetensors",
    )
    config = {"model_type": "chatglm", "padded_vocab_size": tiny.VOCABULARY, "hidden_size": 64}
    config |= {"ffn_hidden_size": 128, "num_layers": 2, "num_attention_heads": 4, "kv_channels": 16}
    config |= {"multi_query_attention": True, "multi_query_group_num": 2, "seq_length": 128}
    config |= {
        "layernorm_epsilon": 0.1,
        "rope_ratio": 0.005,
        "add_qkv_bias": True,
        "auto_map": {"AutoModel": "no.Code"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    close(tiny.logits(qat.load_chatglm(tmp_path)), tiny.logits(native))
    (tmp_path / "config.json").write_text(json.dumps(config | {"rmsnorm": False}))
    with pytest.raises(ValueError, match="rmsnorm=False"):
        qat.load_chatglm(tmp_path)
