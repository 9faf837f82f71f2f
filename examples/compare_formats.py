# %% [markdown]
# # Comparing formats
#
# This rounds one model to several formats, and then trains the best two, since training can change
# their order. Run it as a script, or open it as a notebook in VS Code or Jupytext.

# %% tags=["parameters"]
MODEL = "HuggingFaceTB/SmolLM2-135M"
FORMATS = ["int4g32", "nvfp4", "mxfp4", "hif4", "w4a8"]
OUTPUT = "runs/compare-formats"
SETTINGS = {}  # Flags that `qat compare` and `qat train` share, such as {"data": "train.txt"}

# %% [markdown]
# ## The formats themselves
#
# These are their bits, and their error on Gaussian data. `qat.main` takes the words of any `qat`
# command, and `qat formats` alone lists every format and preset.

# %%
import json
import logging
from pathlib import Path

import qat

qat.main(["formats", ",".join(FORMATS), "--traceback"])

# %% [markdown]
# ## Rounded to nearest, on this model
#
# The page plots the KL to the float model against the size, and shows which layers suffer most.

# %%
Path(OUTPUT).mkdir(parents=True, exist_ok=True)
page = Path(OUTPUT, "rounded.html")
flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
flags += [f"--model={MODEL}", f"--formats={','.join(FORMATS)}", f"--output={page}"]
qat.main(["compare", *flags, "--overwrite", "--traceback"])

_, *rounded = json.loads(page.with_suffix(".json").read_text())["formats"]  # The first is float.
best = [row["label"] for row in sorted(rounded, key=lambda row: row["kl"])[:2]]
print(f"The closest to the float model are {best[0]} and {best[1]}.")

# %% [markdown]
# ## After smoothing, GPTQ and distillation
#
# Both runs get the same steps and seed, and so the same text. `resume` lets this cell go on after
# a stop. To tell a small gap from chance, `qat sweep` repeats such runs over several seeds.

# %%
logging.basicConfig(format="%(message)s")
logging.getLogger("qat").setLevel(logging.INFO)

folders = [f"{OUTPUT}/{name}" for name in best]
results = {}
for name, folder in zip(best, folders, strict=True):
    results[name] = qat.train(
        model=MODEL, weights=name, steps=8, output=folder, resume=True, **SETTINGS
    )

for name, metrics in results.items():
    before, after = metrics["rounded"]["kl"], metrics["trained"]["kl"]
    print(f"{name}: the KL went from {before:.4f} to {after:.4f}.")

# %% [markdown]
# ## The runs side by side

# %%
qat.main(["compare", *folders, f"--output={OUTPUT}/trained.html", "--overwrite", "--traceback"])
