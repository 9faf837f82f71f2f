# %% [markdown]
# # From your chats to a GGUF file
#
# This fine-tunes a model on your chats, quantizes it, and writes a file for llama.cpp and Ollama.
# It needs the extra `gguf`. Run it as a script, or open it as a notebook in VS Code or Jupytext.

# %% tags=["parameters"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = None  # Your file, such as "chats.jsonl". With None, the next cell makes up some chats.
OUTPUT = "runs/chats-to-gguf"
SETTINGS = {}  # Any other flags of `qat train`, such as {"epochs": 1, "retain": 1}

# %% [markdown]
# Each line of the file is one chat. `docs/chats.md` lists the other layouts that are read.

# %%
import json
import logging
import shutil
from pathlib import Path

import qat

logging.basicConfig(format="%(message)s")
logging.getLogger("qat").setLevel(logging.INFO)

if CHATS is None:
    CHATS = "made-up-chats.jsonl"
    with Path(CHATS).open("w") as file:
        for number in range(1, 121):
            messages = [
                {"role": "user", "content": f"What comes after {number}?"},
                {"role": "assistant", "content": f"Arr, that be {number + 1}, matey!"},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")

# %% [markdown]
# ## See what the model will learn
#
# The loss is on the text in double brackets. Check that it holds the answers, each with the token
# that ends it, and nothing else. `qat.main` takes the words of any `qat` command.

# %%
qat.main(["data", CHATS, "--model", MODEL, "--samples", "2", "--traceback"])

# %% [markdown]
# ## Fine-tune, quantize and export
#
# With `export` and no format, the run takes the 4-bit mix that suits the model's widths. To name
# one, add `"weights": "q5_k_m"` to the settings. `resume` lets this cell go on after a stop.

# %%
metrics = qat.train(
    model=MODEL, data=CHATS, finetune=True, export="gguf", output=OUTPUT, resume=True, **SETTINGS
)

for name in ("source", "float", "rounded", "trained"):
    print(f"Perplexity of the held-out answers, {name}: {metrics[name]['perplexity']:.2f}")
print(f"The whole report is {OUTPUT}/report.html")

# %% [markdown]
# `source` is the model that you started from, and `float` the tuned one. `rounded` is that rounded
# to nearest, and `trained` is what the file holds.
#
# ## Check the file, and run it

# %%
gguf_file = Path(OUTPUT, "model.gguf")
print(f"{gguf_file} takes {gguf_file.stat().st_size / 1e6:,.1f} MB.")
if shutil.which("llama-results"):
    status = qat.main(["verify", str(gguf_file), "--traceback"])
    assert status == 0, "llama.cpp does not compute what was trained"
else:
    print("With llama.cpp installed, `qat verify` compares it with the trained model.")

print(f"llama-cli -m {gguf_file}")
print(f"ollama create chat -f {OUTPUT}/Modelfile && ollama run chat")
