"""Samples rows in vLLM. It runs in vLLM's own environment, so it imports nothing of ours.

python -P vllm_sampler.py REQUEST.json ROWS.jsonl
"""

import json
import sys
from pathlib import Path
from typing import Any

# vLLM holds the outputs of one call as Python objects.
_ROWS_A_CALL = 2**15
_BANNED = -100.0  # the lowest bias that it takes


def sample(request: dict[str, Any], path: Path) -> None:
    """Write a line for each row, with the tokens that follow its prompt."""
    import vllm

    rows = request["rows"]
    engine = vllm.LLM(
        request["model"],
        dtype=request["dtype"],
        max_model_len=max(row["length"] for row in rows),
        gpu_memory_utilization=request["memory_share"],
        generation_config="vllm",  # The model's own could narrow the distribution.
        skip_tokenizer_init=True,
        distributed_executor_backend="uni",
        trust_remote_code=request["trust_remote_code"],
    )

    def options_of(row: dict[str, Any]) -> Any:
        banned = request["unknown_ids"]
        if not row["allows_special"]:
            banned = banned + request["special_ids"]
        return vllm.SamplingParams(
            temperature=1.0,
            seed=row["seed"],
            max_tokens=row["length"] - len(row["prompt"]),
            ignore_eos=True,
            stop_token_ids=request["end_ids"],
            logit_bias=dict.fromkeys(banned, _BANNED) or None,
            detokenize=False,
        )

    with path.open("w") as file:
        for start in range(0, len(rows), _ROWS_A_CALL):
            part = rows[start : start + _ROWS_A_CALL]
            prompts = [{"prompt_token_ids": row["prompt"]} for row in part]
            for output in engine.generate(prompts, [options_of(row) for row in part]):
                print(json.dumps(list(output.outputs[0].token_ids)), file=file)


if __name__ == "__main__":
    request_file, rows_file = map(Path, sys.argv[1:])
    sample(json.loads(request_file.read_text()), rows_file)
