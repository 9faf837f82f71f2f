"""Each scheme that `--export vllm` accepts, on a tiny random model in vLLM itself.

    python scripts/benchmarks/vllm_schemes.py VLLM_PYTHON [--only PATTERN]

VLLM_PYTHON is the interpreter of an environment with vLLM. A case that this machine has working
kernels for "ran", if its KL to our model is within the limit of `qat verify`. Any other is
"loaded": vLLM chose its scheme, built the model without kernels, and found a parameter for every
tensor in the file.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import qat
from qat import LayerSpec, Plan
from qat.conversion.modes import in_float, quantizers
from qat.exporters import exporting
from qat.utils.tables import table
from qat.verification import runtimes
from qat.verification.scores import Scores, log_probs

SIZES = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "head_dim": 64},
    "qwen2_moe": _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128},
}
_GROUPS = ("g32", "g64", "g128")
LINEAR = [
    *(
        f"{u}int{bits}{group}"
        for u in ("", "u")
        for bits in range(2, 9)
        for group in ("", *_GROUPS)
    ),
    *("int8/int8", "int8/int8:tensor", "int8:tensor/int8", "int8:tensor/int8:tensor"),
    *("fp8", "fp8/fp8", "fp8/fp8:tensor", "fp8:tensor", "fp8:tensor/fp8", "fp8:tensor/fp8:tensor"),
    *("fp8:128x128", "fp8:128x128/fp8g128"),
    *("mxfp4", "mxfp4/mxfp4", "mxfp8", "mxfp8/mxfp8", "nvfp4", "nvfp4/nvfp4"),
]
EXPERTS = [
    *(kind + group for kind in ("int4", "uint4", "int8") for group in _GROUPS),
    *("int8/int8", "fp8/fp8", "fp8:tensor/fp8:tensor", "fp8:128x128/fp8g128"),
    *("mxfp4", "mxfp4/mxfp4", "mxfp8", "mxfp8/mxfp8", "nvfp4", "nvfp4/nvfp4"),
]
INT4, W8A8 = LayerSpec("int4g64"), LayerSpec("int8", "int8")
IDS = torch.randint(2, 384, (256,), generator=torch.Generator().manual_seed(0)).tolist()
CPU = torch.device("cpu")


def cases() -> dict[str, tuple[str, Plan | LayerSpec, str]]:
    """By title: the family, the plan and the export's format."""
    found = {text: ("llama", LayerSpec(*text.split("/"))) for text in LINEAR}
    found |= {f"experts {text}": ("qwen3_moe", LayerSpec(*text.split("/"))) for text in EXPERTS}
    attention = Plan([("self_attn", INT4)])
    others: dict[str, tuple[str, Plan | LayerSpec]] = {
        "experts of Mixtral": ("mixtral", INT4),
        "experts in a mix": ("mixtral", Plan([("experts", W8A8), ("self_attn", INT4)])),
        "experts and a shared one": ("qwen2_moe", INT4),
        "float experts": ("qwen3_moe", attention),
        "float experts of Mixtral": ("mixtral", attention),
        "head": ("llama", Plan([("*", INT4)])),
        "head of GPT-NeoX": ("gpt_neox", Plan([("*", INT4)])),
        "mix": ("llama", Plan([("mlp", W8A8), ("layers.1", INT4)])),
        "biases": ("qwen2", INT4),
        "kv": ("llama", replace(INT4, kv=qat.QType("fp8:tensor"))),
        "kv alone": ("llama", LayerSpec(kv="fp8:tensor")),
        "rotation": ("llama", replace(INT4, rotation=32)),
        "rotation of nvfp4": ("llama", LayerSpec("nvfp4", "nvfp4", rotation=16)),
        "rotation of two sizes": (
            "llama",
            Plan([("mlp", replace(W8A8, rotation=128)), ("o_proj", replace(INT4, rotation=16))]),
        ),
    }
    targets = {title: (kind, plan, "vllm") for title, (kind, plan) in (found | others).items()}
    for title in ("experts of Mixtral", "head"):
        targets[f"{title}, for transformers"] = (*others[title], "compressed-tensors")
    return targets


@torch.no_grad()
def exported(
    kind: str, plan: Plan | LayerSpec, target: str, path: Path
) -> tuple[float, list[torch.Tensor]]:
    """The limit that `qat verify` would set, and our log-probabilities: as trained, with float
    inputs, and in float."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.06 * torch.randn_like(parameter)).bfloat16())
    qat.prepare(model, plan)
    exporting.adapt(model, target, share_scales=True)
    qat.calibrate_inputs(model, [torch.tensor([IDS])])
    qat.export(model, path, target)

    run = partial(log_probs, model, IDS, CPU)
    found = [run()]
    limit = runtimes.Vllm(CPU, False, None).limit(model, IDS, found[0])
    for quantizer in quantizers(model):
        quantizer.spec = replace(quantizer.spec, input=None)
    for module in model.modules():
        if hasattr(module, "kv_quantizer"):
            module.kv_quantizer = None
    found.append(run())
    with in_float(model):
        return limit, [*found, run()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--only", default="", help="A regular expression for the cases' titles.")
    flags = parser.parse_args()
    chosen = {k: case for k, case in cases().items() if re.search(flags.only, k)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {title: Path(folder, str(index)) for index, title in enumerate(chosen)}
        ours = {title: exported(*chosen[title], path) for title, path in paths.items()}
        for path in paths.values():
            request = {"path": str(path), "ids": IDS, "top": 384, "text": None}
            request |= {"cache_bytes": 2**25, "trust_remote_code": False}
            path.with_suffix(".request").write_text(json.dumps(request))
        worker = Path(__file__).with_name("vllm_cases.py")
        command = [flags.python, "-P", worker, runtimes.VLLM_WORKER, *paths.values()]
        subprocess.run(command, env=runtimes.vllm_environment(), check=True)

        rows = []
        for title, path in paths.items():
            answer, figures = json.loads(path.with_suffix(".answer").read_text()), [""] * 4
            if "ids" in answer:
                theirs = Scores(*map(torch.tensor, (answer["log_probs"], answer["ids"])))
                limit, own = ours[title]
                found = [limit, *map(theirs.kl, own)]
                answer["state"] = "ran" if found[1] <= limit else "differs"
                figures = [f"{figure:.5f}" for figure in found]
            rows.append([title, answer["state"], *figures, answer["schemes"]])
    header = [
        "Case",
        "In vLLM",
        "Limit",
        "KL: to ours",
        "to its weights alone",
        "to float",
        "Schemes",
    ]
    print(table(header, rows))
    return int(any(row[1] not in ("ran", "loaded") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
