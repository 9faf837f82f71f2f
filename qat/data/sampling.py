"""Text that a model writes itself, for runs without data."""

import copy
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from qat.data.tokens import opening
from qat.utils.devices import device_of, has_bf16
from qat.utils.files import staged
from qat.utils.progress import progress
from qat.utils.tensors import read_tensors

VERSION = 1
_TOKENS_AT_ONCE = 2**14


def sampled_text(model: Any, tokenizer: Any, rows: int, length: int, seed: int) -> Tensor:
    """`rows` documents of `length` tokens, from the cache if they were sampled before."""
    path = cache_folder() / f"samples-{_fingerprint(model, rows, length, seed)}.safetensors"
    try:
        ids = read_tensors(path)["input_ids"]
    except ValueError:
        ids = _sample(model, tokenizer, rows, length, seed)
        with suppress(OSError), staged(path) as draft:  # a run does not depend on its cache
            save_file({"input_ids": ids}, draft, {"format": "qat-samples", "version": str(VERSION)})
    return ids


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("QAT_CACHE") or home / "qat")


@torch.no_grad()
def _sample(model: Any, tokenizer: Any, rows: int, length: int, seed: int) -> Tensor:
    from transformers import GenerationConfig

    device, special = device_of(model), sorted(set(tokenizer.all_special_ids))
    if model.dtype == torch.float32 and has_bf16(device):  # twice as fast, and as good a text
        narrow = {id(p): nn.Parameter(p.detach().bfloat16()) for p in model.parameters()}
        model = copy.deepcopy(model, narrow)
    # Varied first tokens give varied topics. Low ids are the common tokens of most vocabularies.
    common = sorted(set(range(min(len(tokenizer), 8192))) - set(special))
    words = [i for i in common if tokenizer.decode([i]).strip().isalpha()] or common
    start = opening(tokenizer)
    # Plain sampling: a model's own settings, such as top-k, would narrow the text.
    config = GenerationConfig(
        do_sample=True,
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        repetition_penalty=1.0,
        max_length=length,
        suppress_tokens=special or None,
        pad_token_id=(special or [0])[0],
        use_cache=True,
    )
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        picks = torch.randint(len(words), (rows,)).tolist()
        prompts = torch.tensor([[*start, words[pick]] for pick in picks], device=device)
        if prompts.shape[1] >= length:
            return prompts.cpu()
        count = min(max(round(rows * length / _TOKENS_AT_ONCE), 1), rows)  # equal parts
        parts = [
            model.generate(part, attention_mask=torch.ones_like(part), generation_config=config)
            for part in progress(prompts.tensor_split(count), "Sampling text")
        ]
    return torch.cat(parts).cpu()


def _fingerprint(model: Any, *settings: int) -> str:
    digest = hashlib.sha256(repr((VERSION, type(model).__name__, settings)).encode())
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        digest.update(values[:: max(len(values) // 4096, 1)].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
