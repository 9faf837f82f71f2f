"""The random models, tokenizer and tokens of `gpu.py`."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import DEVICE


@dataclass(frozen=True)
class Scale:
    """The sizes of everything that is timed."""

    widths: dict[str, dict[str, Any]]
    """The config of each model, without its vocabulary and its number of blocks."""
    vocabulary_per_block: int
    """With so many tokens for each block, the embeddings keep their share of the full model."""
    full_vocabulary: int
    matrix: tuple[int, int]
    """The shape on which the kernels run."""
    seq_len: int
    step_rows: int
    calibration_rows: int
    sampled: tuple[int, int]
    """The number and the length of the rows that are sampled."""
    rounds: int
    autoround_iterations: int


# These are the widths of Llama 3.1 8B and of Qwen3-30B-A3B.
_HEADS = {"num_attention_heads": 32, "head_dim": 128}
_DENSE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
_EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
REAL = Scale(
    widths={
        "dense": _DENSE | _HEADS | {"num_key_value_heads": 8},
        "experts": _EXPERTS
        | _HEADS
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    },
    vocabulary_per_block=4096,
    full_vocabulary=128256,
    matrix=(14336, 4096),
    seq_len=2048,
    step_rows=4,
    calibration_rows=32,
    sampled=(256, 256),
    rounds=7,
    autoround_iterations=200,
)

_SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY = Scale(
    widths={
        "dense": _DENSE | _SMALL | {"intermediate_size": 128},
        "experts": _EXPERTS
        | _SMALL
        | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    },
    vocabulary_per_block=128,
    full_vocabulary=512,
    matrix=(128, 128),
    seq_len=32,
    step_rows=2,
    calibration_rows=8,
    sampled=(4, 8),
    rounds=1,
    autoround_iterations=2,
)


@dataclass(frozen=True)
class Workload:
    """A model of some blocks at some scale, with its tokenizer and its tokens."""

    name: str
    scale: Scale
    blocks: int

    @property
    def vocabulary(self) -> int:
        return self.scale.vocabulary_per_block * self.blocks

    def model(self, dtype: torch.dtype) -> Any:
        """Return the model on `DEVICE`, with the same random weights in every call."""
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            **self.scale.widths[self.name],
            num_hidden_layers=self.blocks,
            vocab_size=self.vocabulary,
            max_position_embeddings=8192,
            bos_token_id=1,
            eos_token_id=0,
            pad_token_id=0,
        )
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    def tokenizer(self) -> Any:
        """Return a tokenizer with a made-up word for each token."""
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        special = {"eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
        words = [*special.values(), *(f"w{n}" for n in range(len(special), self.vocabulary))]
        ids = {word: index for index, word in enumerate(words)}
        core = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Whitespace()
        return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<eos>", **special)

    def tokens(self, rows: int) -> torch.Tensor:
        """Return random rows without special tokens, on the CPU. More rows start with the same."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(3, self.vocabulary, (rows, self.scale.seq_len), generator=generator)

    def checkpoint(self, work: Path) -> Path:
        """Return a folder with the model in bf16 and its tokenizer. The first call writes it."""
        folder = work / self.name
        if not folder.exists():
            partial = work / "partial"  # A part may be stopped while it writes.
            shutil.rmtree(partial, ignore_errors=True)
            self.model(torch.bfloat16).save_pretrained(partial)
            self.tokenizer().save_pretrained(partial)
            partial.rename(folder)
        return folder

    def data_file(self, work: Path, rows: int) -> Path:
        """Write so many rows of `tokens` as a file that `qat train` reads."""
        path = work / "tokens.jsonl"
        lines = [json.dumps({"input_ids": ids}) for ids in self.tokens(rows).tolist()]
        path.write_text("\n".join(lines))
        return path
