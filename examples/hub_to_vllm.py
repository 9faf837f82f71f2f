# %% [markdown]
# # From a model on the hub to vLLM
#
# This quantizes a model without any data, and writes a folder for vLLM. It needs the extra
# `compressed-tensors`. Run it as a script, or open it as a notebook in VS Code or Jupytext.

# %% tags=["parameters"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = "runs/hub-to-vllm"
SETTINGS = {}  # Any other flags of `qat train`, such as {"weights": "w4a16", "time": "2h"}

# %% [markdown]
# ## See what it will take
#
# A dry run reads no weights. It logs the formats that it has chosen for vLLM, and refuses whatever
# the real run would refuse before it starts.

# %%
import logging

import qat

logging.basicConfig(format="%(message)s")
logging.getLogger("qat").setLevel(logging.INFO)

settings = {"model": MODEL, "export": "vllm", "output": OUTPUT, "resume": True} | SETTINGS
forecast = qat.train(**settings, dry_run=True)
print(f"Memory: {forecast['memory'] / 1e9:.1f} GB")
print(f"Time: roughly {forecast['seconds'] / 60:.0f} minutes")
print(f"Export: {forecast['export'] / 1e6:,.1f} MB")

# %% [markdown]
# ## Quantize and export
#
# The model writes its own text, on which it is smoothed, rounded with GPTQ and distilled. If you
# have text like that which it will serve, add that as `"data"`. `resume` lets this cell go on
# after a stop.

# %%
metrics = qat.train(**settings)

print(f"KL to the float model, rounded to nearest: {metrics['rounded']['kl']:.4f}")
print(f"KL to the float model, as exported: {metrics['trained']['kl']:.4f}")
print(f"The whole report is {OUTPUT}/report.html")

# %% [markdown]
# ## Check the folder, and serve it
#
# `qat verify` runs the export in each runtime that is installed: transformers, and vLLM if it is
# there. `qat.main` takes the words of any `qat` command.

# %%
status = qat.main(["verify", f"{OUTPUT}/vllm", "--traceback"])
assert status == 0, "a runtime does not compute what was trained"

print(f"vllm serve {OUTPUT}/vllm")
print(f"qat export {OUTPUT}/vllm --push-to-hub NAME")
