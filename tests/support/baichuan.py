"""A stand-in for Baichuan's remote code, with its names, layouts and arguments."""

import torch
from torch import nn

WIDTH, HEADS = 64, 4


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(1 + 0.2 * torch.randn(WIDTH)), 1e-6

    def forward(self, x):
        x = x / (x.float().square().mean(-1, keepdim=True) + self.epsilon).sqrt()
        return self.weight * x.to(self.weight.dtype)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, 96, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(96, WIDTH, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def tables(x, seq_len):
    angles = torch.arange(seq_len)[:, None] * 1e4 ** -torch.linspace(0, 1, 9)[:8].repeat(2)
    return angles.cos()[None, None], angles.sin()[None, None]


class Attention(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.num_heads, self.W_pack = HEADS, nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        if rotary:
            self.rotary_emb = tables

    def forward(self, hidden_states, attention_mask=None, position_ids=None, **_):
        q, k, v = (x.unflatten(-1, (HEADS, -1)) for x in self.W_pack(hidden_states).chunk(3, -1))
        if position_ids is not None:  # as complex numbers, of each value and the one 8 further on
            turn = torch.complex(*(t[0, 0, position_ids, None, :8] for t in tables(v, v.shape[1])))
            turned = (torch.complex(*x.chunk(2, -1)) * turn for x in (q, k))
            q, k = (torch.cat((x.real, x.imag), -1) for x in turned)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4 + attention_mask
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        return self.o_proj(mixed.flatten(2)), None, None


class _Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.mlp = Attention(isinstance(self, DecoderLayer)), Mlp()
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(), RMSNorm()

    def forward(self, x, **given):
        x = x + self.self_attn(hidden_states=self.input_layernorm(x), use_cache=False, **given)[0]
        return (x + self.mlp(self.post_attention_layernorm(x)),)


class DecoderLayer(_Layer):
    """Of the 7B model."""


class BaichuanLayer(_Layer):
    """Of the 13B model."""


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.embed_tokens, self.norm = nn.Embedding(384, WIDTH), RMSNorm()
        self.layers = nn.ModuleList(layer() for _ in range(2))

    def forward(self, ids):
        x, steps = self.embed_tokens(ids), torch.arange(ids.shape[1])
        causal = torch.full((len(steps),) * 2, -torch.inf).triu(1)
        given = {"attention_mask": causal[None, None], "position_ids": steps[None]}
        if isinstance(self.layers[0], BaichuanLayer):
            given = {"attention_mask": causal + 0.25 ** torch.arange(1, 5)[:, None, None] * steps}
        for layer in self.layers:
            (x,) = layer(x, **given)
        return self.norm(x)
