"""Scores tokens in vLLM. It runs in vLLM's own environment, so it imports nothing of ours.

python vllm_worker.py REQUEST.json ANSWER.json
"""

import json
import sys
from pathlib import Path
from typing import Any


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """For each token but the first: the likeliest ones in its place, and their logarithms."""
    import torch
    import vllm
    from vllm.platforms import current_platform

    ids, top, text = request["ids"], request["top"], request["text"]
    options: dict[str, Any] = {}
    if current_platform.is_cpu():  # it would take most of the machine's memory
        options["kv_cache_memory_bytes"] = request["cache_bytes"]
        torch.cpu._init_amx()  # its 4-bit kernel uses AMX without asking the system first
    engine = vllm.LLM(
        request["path"],
        enforce_eager=True,
        max_model_len=len(ids) + 1,
        max_num_seqs=1,
        max_logprobs=top,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
        skip_tokenizer_init=text is None,
        trust_remote_code=request["trust_remote_code"],
        **options,
    )
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=top, detokenize=False)
    (output,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    best = [
        sorted(((entry.logprob, token) for token, entry in place.items()), reverse=True)[:top]
        for place in output.prompt_logprobs[1:]
    ]
    return {
        "tokens": None if text is None else engine.get_tokenizer().encode(text),
        "ids": [[token for _, token in place] for place in best],
        "log_probs": [[value for value, _ in place] for place in best],
    }


def explained(error: Exception) -> str:
    """In one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


if __name__ == "__main__":
    asked, reply = map(Path, sys.argv[1:])
    try:
        found = answer(json.loads(asked.read_text()))
    except Exception as error:
        found = {"error": explained(error)}
    reply.write_text(json.dumps(found))
