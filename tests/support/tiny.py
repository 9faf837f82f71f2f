"""Small random models, text and tokenizers for the tests. Nothing here needs a network."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 384
_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
_BERT = {k: v for k, v in _LLAMA.items() if k not in ("num_key_value_heads", "head_dim")}
_ENDS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 0}
CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _LLAMA,
    "gemma2": _LLAMA | {"sliding_window": 5, "attn_logit_softcapping": 2.0},
    "olmo2": _LLAMA,
    "glm": _LLAMA,
    "gpt2": _ENDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "gpt_neo": _ENDS
    | {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "max_position_embeddings": 128}
    | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "bloom": _ENDS | {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": _BERT,
    "bert": _BERT,
    "megatron-bert": _BERT,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "t5": {"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2}
    | {"num_heads": 4, "decoder_start_token_id": 0},
    "opt": _ENDS
    | {"hidden_size": 64, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"word_embed_proj_dim": 64},
}
CAUSAL = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo2", "glm", "gpt2", "gpt_neo"]
FAMILIES = [*CAUSAL, "bert", "megatron-bert", "bloom"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def model(kind="llama", **changes):
    """In eval mode. Norm weights and biases are random, so that no mistake in them can hide."""
    torch.manual_seed(0)
    attention = changes.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    auto = transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else auto
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else auto
    built = auto.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif kind != "t5":
                parameter.normal_(0, 0.08)
    return built.eval()


def ids(rows=2, length=16, seed=0):
    return torch.randint(
        2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed)
    )


def batches(count=4, length=32, seed=1):
    return list(ids(4 * count, length, seed).split(4))


def logits(net, tokens=None, **inputs):
    tokens = ids() if tokens is None else tokens
    if net.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return net(tokens, **inputs).logits


def gradients(net, output):
    net.zero_grad()
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output.float() * weights).mean().backward()
    return {n: p.grad.clone() for n, p in net.named_parameters() if p.grad is not None}


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def close(a, b, tolerance=1e-5):
    """Relative to the largest value of each tensor."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        top = max(float(value.abs().max()) for value in b.values())
        for key in a:
            bound = tolerance * max(float(b[key].abs().max()), top * 1e-2)
            torch.testing.assert_close(
                a[key], b[key], rtol=0, atol=bound, msg=lambda m, k=key: f"{k}: {m}"
            )
    else:
        bound = tolerance * float(b.detach().abs().max()) if b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=bound)


def sentences(count, seed=0):
    rng = random.Random(seed)
    parts = (
        ["The miller", "A heron", "Our neighbour", "The café owner", "Zoë", "Every sailor"],
        ["painted", "counted", "carried", "mended", "sold"],
        ["the boats", "7 lanterns", "a wooden gate", "the nets", "42 apples"],
        ["at dawn.", "by the river.", "in winter, slowly.", "for €5."],
    )
    return [" ".join(rng.choice(part) for part in parts) for _ in range(count)]


def tokenizer():
    """Byte-level BPE that adds BOS, and whose EOS is also its padding."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(sentences(200), trainer)
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=CHAT_TEMPLATE,
    )


def reader(settings):
    """The model, the placement and the data of a run with these settings."""
    from qat.config.settings import TrainSettings
    from qat.runs.reading import open_for_reading

    return open_for_reading(TrainSettings.checked(settings))
