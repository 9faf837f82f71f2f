"""Scores tokens in vLLM. It runs in vLLM's own environment, so it imports nothing of ours.

python vllm_worker.py REQUEST.json ANSWER.json
"""

import json
import sys
from pathlib import Path
from typing import Any

SHARE_OF_FREE_MEMORY = 0.9


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """List, for each token but the first, the likeliest ones in its place and their log-probs."""
    import torch
    import vllm
    from vllm.platforms import current_platform

    ids = request["ids"]
    top = request["top"]
    text = request["text"]
    options: dict[str, Any] = {}
    if current_platform.is_cpu():  # There, its cache would take most of the machine's memory.
        options["kv_cache_memory_bytes"] = request["cache_bytes"]
        torch.cpu._init_amx()  # Its 4-bit kernel uses AMX without asking the system first.
    else:  # By default it refuses to start unless nearly all of the device is free.
        free, total = torch.get_device_module(current_platform.device_type).mem_get_info()
        options["gpu_memory_utilization"] = SHARE_OF_FREE_MEMORY * free / total
    engine = vllm.LLM(
        request["path"],
        enforce_eager=True,
        max_model_len=len(ids) + 1,
        max_num_seqs=1,
        language_model_only=True,  # A tower would want room for images, and there are none.
        max_logprobs=top,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
        skip_tokenizer_init=text is None,
        trust_remote_code=request["trust_remote_code"],
        **options,
    )
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=top, detokenize=False)
    (output,) = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)
    reply: dict[str, Any] = {"tokens": None, "ids": [], "log_probs": []}
    for position in output.prompt_logprobs[1:]:
        # vLLM also lists the token that is there, even if that is not among the likeliest.
        ranked = sorted(((entry.logprob, token) for token, entry in position.items()), reverse=True)
        reply["ids"].append([token for _, token in ranked[:top]])
        reply["log_probs"].append([log_prob for log_prob, _ in ranked[:top]])
    if text is not None:
        reply["tokens"] = engine.get_tokenizer().encode(text)
    return reply


def explained(error: Exception) -> str:
    """Describe an error in one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


if __name__ == "__main__":
    request_file, reply_file = map(Path, sys.argv[1:])
    try:
        result = answer(json.loads(request_file.read_text()))
    except Exception as error:
        result = {"error": explained(error)}
    reply_file.write_text(json.dumps(result))
