"""The bytes that whole runs send to their device and write to their disk, over the checkpoint's.

    python scripts/benchmarks/traffic.py uploads wiki.valid.raw
    python scripts/benchmarks/traffic.py disk --config recipes/configs/int4g32.yaml --data ...

`uploads` runs a random Llama on the tests' stand-in device, which counts what it is sent. `disk`
takes the flags of `qat train`, and reads Linux's account of the process.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from common import MODEL

import qat

SUPPORT = Path(__file__).parents[2] / "tests" / "support"


def uploads(text: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    sys.path.insert(0, str(SUPPORT))
    import counting_uploads

    with tempfile.TemporaryDirectory() as folder:
        # A small vocabulary leaves the embedding about the share that it has in a large model.
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer = tokenizer.train_new_from_iterator([Path(text).read_text("utf-8")], 2048)
        sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
        config = LlamaConfig(**sizes, num_hidden_layers=16, vocab_size=len(tokenizer))
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(f"{folder}/float")
        tokenizer.save_pretrained(f"{folder}/float")
        default: dict[str, object] = {
            "model": f"{folder}/float",
            "data": text,
            "inputs": "nvfp4",
            "export": "packed",
        }
        default |= {"seq_len": 32, "calibration_tokens": 256, "eval_windows": 4, "steps": 2}
        streamed = default | {"stages": "reshape,initialise", "max_memory": "least"}
        runs = [default | {"output": f"{folder}/a"}, streamed | {"output": f"{folder}/b"}]
        counting_uploads.uploads(runs, f"{folder}/result.json")
        for result in json.loads(Path(folder, "result.json").read_text()):
            print(f"resident: {result['resident']}; uploads: {result['ratio']:.2f} checkpoints")


def disk(flags: list[str]) -> None:
    from huggingface_hub import hf_hub_download

    checkpoint = Path(hf_hub_download(MODEL, "model.safetensors")).stat().st_size
    before = psutil.Process().io_counters()
    start = time.perf_counter()
    if qat.main(["train", *flags]):
        raise SystemExit(1)
    after = psutil.Process().io_counters()
    written = max(after.write_bytes - before.write_bytes, after.write_chars - before.write_chars)
    minutes = (time.perf_counter() - start) / 60
    print(
        f"wrote {written / 1e9:.2f} GB, {written / checkpoint:.2f} checkpoints; {minutes:.1f} min"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["uploads"]:
        uploads(sys.argv[2])
    elif sys.argv[1:2] == ["disk"]:
        disk(sys.argv[2:])
    else:
        raise SystemExit(__doc__)
