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
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import qat
from qat import LayerSpec, Plan
from qat.conversion.modes import in_float, quantizers
from qat.exporters import exporting
from qat.utils.tables import table
from qat.verification import runtimes
from qat.verification.scores import Scores, log_probs

SIZES = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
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
_BLOCK_FLOATS = ["mxfp4", "mxfp4/mxfp4", "mxfp8", "mxfp8/mxfp8", "nvfp4", "nvfp4/nvfp4"]

# These two lists hold the formats to try in linear layers and in experts, as WEIGHTS[/INPUTS].
LINEAR = [
    f"{kind}{bits}{group}"
    for kind in ("int", "uint")
    for bits in range(2, 9)
    for group in ("", *_GROUPS)
]
LINEAR += ["int8/int8", "int8/int8:tensor", "int8:tensor/int8", "int8:tensor/int8:tensor"]
LINEAR += ["fp8", "fp8/fp8", "fp8/fp8:tensor"]
LINEAR += ["fp8:tensor", "fp8:tensor/fp8", "fp8:tensor/fp8:tensor"]
LINEAR += ["fp8:128x128", "fp8:128x128/fp8g128"]
LINEAR += _BLOCK_FLOATS
EXPERTS = [kind + group for kind in ("int4", "uint4", "int8") for group in _GROUPS]
EXPERTS += ["int8/int8", "fp8/fp8", "fp8:tensor/fp8:tensor", "fp8:128x128/fp8g128"]
EXPERTS += _BLOCK_FLOATS

INT4 = LayerSpec("int4g64")
W8A8 = LayerSpec("int8", "int8")
HEADER = ["Case", "In vLLM", "Limit", "KL: to ours", "to its weights alone", "to float", "Schemes"]
IDS = torch.randint(2, 384, (256,), generator=torch.Generator().manual_seed(0)).tolist()
CPU = torch.device("cpu")


class Case(NamedTuple):
    """One export to try."""

    family: str
    plan: Plan | LayerSpec
    target: str = "vllm"


class Expected(NamedTuple):
    """The KL that `qat verify` would allow, and our own log-probabilities of `IDS`."""

    limit: float
    as_trained: torch.Tensor
    with_float_inputs: torch.Tensor
    in_float: torch.Tensor


def all_cases() -> dict[str, Case]:
    """Return the cases by their titles."""
    cases = {}
    for text in LINEAR:
        cases[text] = Case("llama", LayerSpec(*text.split("/")))
    for text in EXPERTS:
        cases[f"experts {text}"] = Case("qwen3_moe", LayerSpec(*text.split("/")))
    attention = Plan([("self_attn", INT4)])
    two_rotations = Plan(
        [("mlp", replace(W8A8, rotation=128)), ("o_proj", replace(INT4, rotation=16))]
    )
    cases |= {
        "experts of Mixtral": Case("mixtral", INT4),
        "experts in a mix": Case("mixtral", Plan([("experts", W8A8), ("self_attn", INT4)])),
        "experts and a shared one": Case("qwen2_moe", INT4),
        "float experts": Case("qwen3_moe", attention),
        "float experts of Mixtral": Case("mixtral", attention),
        "head": Case("llama", Plan([("*", INT4)])),
        "head of GPT-NeoX": Case("gpt_neox", Plan([("*", INT4)])),
        "mix": Case("llama", Plan([("mlp", W8A8), ("layers.1", INT4)])),
        "biases": Case("qwen2", INT4),
        "kv": Case("llama", replace(INT4, kv=qat.QType("fp8:tensor"))),
        "kv alone": Case("llama", LayerSpec(kv="fp8:tensor")),
        "rotation": Case("llama", replace(INT4, rotation=32)),
        "rotation of nvfp4": Case("llama", LayerSpec("nvfp4", "nvfp4", rotation=16)),
        "rotation of two sizes": Case("llama", two_rotations),
    }
    for title in ("experts of Mixtral", "head"):
        cases[f"{title}, for transformers"] = cases[title]._replace(target="compressed-tensors")
    return cases


@torch.no_grad()
def export_case(case: Case, path: Path) -> Expected:
    """Export a tiny random model for this case, and return what vLLM is compared with."""
    torch.manual_seed(0)
    options = SIZES | FAMILIES[case.family]
    config = transformers.AutoConfig.for_model(case.family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.06 * torch.randn_like(parameter)).bfloat16())
    qat.prepare(model, case.plan)
    exporting.adapt(model, case.target, share_scales=True)
    qat.calibrate_inputs(model, [torch.tensor([IDS])])
    qat.export(model, path, case.target)

    as_trained = log_probs(model, IDS, CPU)
    limit = runtimes.Vllm(CPU, False, None).limit(model, IDS, as_trained)
    for quantizer in quantizers(model):
        quantizer.spec = replace(quantizer.spec, input=None)
    for module in model.modules():
        if hasattr(module, "kv_quantizer"):
            module.kv_quantizer = None
    with_float_inputs = log_probs(model, IDS, CPU)
    with in_float(model):
        return Expected(limit, as_trained, with_float_inputs, log_probs(model, IDS, CPU))


def run_in_vllm(python: str, paths: list[Path]) -> None:
    """Have `vllm_cases.py` try each export. It leaves a file `.answer` beside each."""
    for path in paths:
        request = {
            "path": str(path),
            "ids": IDS,
            "top": SIZES["vocab_size"],
            "text": None,
            "cache_bytes": 2**25,
            "trust_remote_code": False,
        }
        path.with_suffix(".request").write_text(json.dumps(request))
    script = Path(__file__).with_name("vllm_cases.py")
    command = [python, "-P", str(script), str(runtimes.VLLM_WORKER), *map(str, paths)]
    subprocess.run(command, env=runtimes.vllm_environment(), check=True)


def table_row(title: str, path: Path, expected: Expected) -> list[str]:
    """Return a case's cells under `HEADER`."""
    answer = json.loads(path.with_suffix(".answer").read_text())
    if "ids" not in answer:
        return [title, answer["state"], "", "", "", "", answer["schemes"]]
    served = Scores(torch.tensor(answer["log_probs"]), torch.tensor(answer["ids"]))
    kl = served.kl(expected.as_trained)
    state = "ran" if kl <= expected.limit else "differs"
    figures = [
        expected.limit,
        kl,
        served.kl(expected.with_float_inputs),
        served.kl(expected.in_float),
    ]
    cells = [f"{figure:.5f}" for figure in figures]
    return [title, state, *cells, answer["schemes"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--only", default="", help="A regular expression for the cases' titles.")
    args = parser.parse_args()
    cases = {title: case for title, case in all_cases().items() if re.search(args.only, title)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {title: Path(folder, str(index)) for index, title in enumerate(cases)}
        expected = {title: export_case(cases[title], path) for title, path in paths.items()}
        run_in_vllm(args.python, list(paths.values()))
        rows = [table_row(title, path, expected[title]) for title, path in paths.items()]
    print(table(HEADER, rows))
    return int(any(state not in ("ran", "loaded") for _, state, *_ in rows))


if __name__ == "__main__":
    sys.exit(main())
