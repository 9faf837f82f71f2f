"""Takes vLLM's place in the tests of sampling, with the part of its interface that they use.

It writes random tokens by each request's seed, and notes its process in `$VLLM_STAND_IN`.
"""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace


@dataclass
class SamplingParams:
    temperature: float
    seed: int
    max_tokens: int
    ignore_eos: bool
    stop_token_ids: list
    logit_bias: dict | None
    detokenize: bool


class LLM:
    def __init__(self, model, max_model_len, **options):
        if os.environ.get("VLLM_STAND_IN_FAILS"):
            raise RuntimeError("no kernel for this model")
        self._vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
        self._max_model_len = max_model_len
        note = {"pid": os.getpid(), "rank": os.environ.get("RANK"), **options}
        Path(os.environ["VLLM_STAND_IN"]).write_text(json.dumps(note))

    def generate(self, prompts, options):
        pairs = zip(prompts, options, strict=True)
        return [self._output(prompt["prompt_token_ids"], each) for prompt, each in pairs]

    def _output(self, prompt, options):
        assert options.max_tokens > 0 and len(prompt) + options.max_tokens <= self._max_model_len
        generator = random.Random(options.seed)
        allowed = [i for i in range(self._vocabulary) if i not in (options.logit_bias or {})]
        ids = []
        while len(ids) < options.max_tokens and not set(ids[-1:]) & set(options.stop_token_ids):
            ids.append(generator.choice(allowed))
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=tuple(ids))])
