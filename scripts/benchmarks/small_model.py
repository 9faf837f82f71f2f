"""What training takes off the KL after GPTQ, on a model small enough for a token a weight.

    python scripts/benchmarks/small_model.py FOLDER [--tokens 131072 1M] [--only int4g32]

The model is pythia-14m, with its vocabulary cut to the 4,096 tokens that it predicts most. It
calibrates, trains and is scored on its own samples, by `qat.train` with its default recipe.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import qat

SOURCE = "EleutherAI/pythia-14m"
VOCABULARY = 4096
END = "<|endoftext|>"
SETTINGS = {
    "seq_len": 128,
    "batch_size": 4,
    "calibration_tokens": 16384,
    "fisher_tokens": 8192,
    "eval_windows": 128,
    "mixed_precision": "no",
}
"""Every length starts from the same calibration, in fp32."""
FORMATS = {
    "int4g32": {"weights": "int4g32"},
    "int3g64": {"weights": "int3g64"},
    "nvfp4-w4a4": {"weights": "nvfp4", "inputs": "nvfp4"},
}


@torch.no_grad()
def commonest_tokens(model: Any, end: int) -> list[int]:
    """Return the end token, and those with the largest mean probability in the model's samples."""
    torch.manual_seed(0)
    starts = torch.full((128, 1), end)
    samples = model.generate(starts, do_sample=True, top_k=0, max_length=64, pad_token_id=end)
    sums = [model(rows).logits.softmax(-1).sum((0, 1)) for rows in samples.split(8)]
    probability = torch.stack(sums).sum(0)
    probability[end] = torch.inf
    return probability.topk(VOCABULARY).indices.tolist()


def cut_model(folder: Path) -> None:
    """Save the model with its small vocabulary, and a tokenizer for that."""
    model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    source_tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    kept = commonest_tokens(model, source_tokenizer.eos_token_id)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data = layer.weight.data[kept]
    model.config.vocab_size = VOCABULARY
    model.save_pretrained(folder)

    pieces = [(token, -1.0) for token in source_tokenizer.convert_ids_to_tokens(kept)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)
    wrapped.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and the runs, which are reused")
    parser.add_argument("--tokens", nargs="+", default=["131072", "1048576"])
    parser.add_argument("--only", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--trainable", nargs="+", default=["all"])
    parser.add_argument("--set", type=json.loads, default={}, help="more settings, as JSON")
    args = parser.parse_args()
    model = args.folder / "model"
    if not model.exists():
        cut_model(model)

    for tokens in args.tokens:
        for name in args.only:
            for trainable in args.trainable:
                start = time.process_time()
                metrics = qat.train(
                    model=str(model),
                    train_tokens=tokens,
                    trainable=trainable,
                    output=str(args.folder / f"{name}-{trainable}-{tokens}"),
                    resume=True,
                    **(SETTINGS | FORMATS[name] | args.set),
                )
                before = metrics["stages"]["initialise"]["kl"]
                after = metrics["stages"]["train"]["kl"]
                print(
                    f"RESULT {name}, {trainable}, {tokens} tokens: rounded "
                    f"{metrics['rounded']['kl']:.4f}, GPTQ {before:.4f}, trained {after:.4f}, "
                    f"{1 - after / before:.1%} off, {time.process_time() - start:.0f} CPU-seconds",
                    flush=True,
                )


if __name__ == "__main__":
    main()
