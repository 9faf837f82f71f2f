"""Each scheme that `--export vllm` accepts, on a tiny random model in vLLM itself.

    python scripts/benchmarks/vllm_schemes.py VLLM_PYTHON [--only PATTERN]

VLLM_PYTHON is the interpreter of an environment with vLLM. A case that this machine has working
kernels for "ran", if its KL to our model is within the limit of `qat verify`. Any other is
"loaded": vLLM chose its scheme, built the model without kernels, and found a parameter for every
tensor in the file. The multimodal cases need torchvision there.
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
from safetensors.torch import load_file, save_file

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
# Where each token goes to every expert, no near tie of the router adds to the KL.
_ALL_ROUTED = _ROUTED | {"num_experts_per_tok": 4}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "head_dim": 64},
    "qwen2_moe": _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "mistral": {},
    "qwen3": {"head_dim": 64},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64},
    "nemotron_h": {
        **_ALL_ROUTED,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "head_dim": 64,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 128,
        "mamba_num_heads": 32,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 64,
    },
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 64,
        "global_head_dim": 64,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 4,
        "moe_intermediate_size": 128,
    },
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5
    | _ALL_ROUTED
    | {"num_experts": 4, "shared_expert_intermediate_size": 128},
}
_TOWER = {"hidden_size": 128, "intermediate_size": 256}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
TOWERS: dict[str, dict[str, Any]] = {
    "gemma4": _TOWER
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    | {"position_embedding_size": 64},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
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
LINEAR += ["int4g128/fp8", *_BLOCK_FLOATS]
EXPERTS = [kind + group for kind in ("int4", "uint4", "int8") for group in _GROUPS]
EXPERTS += ["int2g64", "int3g64", "uint3g64", "int6g64", "uint8g64", "int4", "uint4", "int8"]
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
    has_negative_scales: bool = False
    """Whether the scales are searched as in a run without `--export`."""
    opener: str | None = None
    """The class that opens the float model, if that is not the one that saved it."""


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
        "negative scales": Case("llama", INT4, has_negative_scales=True),
        "biases": Case("qwen2", INT4),
        "kv": Case("llama", replace(INT4, kv=qat.QType("fp8:tensor"))),
        "kv alone": Case("llama", LayerSpec(kv="fp8:tensor")),
        "rotation": Case("llama", replace(INT4, rotation=32)),
        "rotation of nvfp4": Case("llama", LayerSpec("nvfp4", "nvfp4", rotation=16)),
        "rotation of two sizes": Case("llama", two_rotations),
    }
    mixed = Plan([("mlp", W8A8), ("lm_head", None), ("embed_tokens", None), ("*", INT4)])
    cases |= {
        "gpt_oss": Case("gpt_oss", Plan([("experts", LayerSpec("mxfp4"))])),
        "gpt_oss, float experts": Case("gpt_oss", attention),
        "nemotron_h": Case("nemotron_h", INT4),
        "nemotron_h, nvfp4": Case("nemotron_h", LayerSpec("nvfp4", "nvfp4")),
        "nemotron_h, fp8": Case("nemotron_h", LayerSpec("fp8", "fp8")),
        "nemotron_h, a mix": Case("nemotron_h", Plan([("experts", INT4), ("in_proj", W8A8)])),
        "gemma4": Case("gemma4", INT4),
        "gemma4, nvfp4": Case("gemma4", LayerSpec("nvfp4", "nvfp4")),
        "gemma4, a mix": Case("gemma4", Plan([("experts", INT4), ("self_attn", W8A8)])),
        "gemma4, float attention": Case("gemma4", Plan([("experts", INT4)])),
        "qwen3_5": Case("qwen3_5", INT4),
        "qwen3_5, a mix": Case("qwen3_5", mixed),
        "qwen3_5, tower and head": Case("qwen3_5", Plan([("visual.blocks", INT4), ("*", INT4)])),
        "qwen3_5, text alone": Case("qwen3_5", INT4, opener="AutoModelForCausalLM"),
        "qwen3_5_moe": Case("qwen3_5_moe", INT4),
    }
    for family in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"):
        cases[f"embedding of {family}"] = Case(family, Plan([("embed_tokens", INT4), ("*", INT4)]))
    for title in ("experts of Mixtral", "head"):
        cases[f"{title}, for transformers"] = cases[title]._replace(target="compressed-tensors")
    return cases


@torch.no_grad()
def float_model(case: Case, folder: Path) -> "transformers.PreTrainedModel":
    """Save a tiny random model of the case's family as the hub has it, and open it from there."""
    torch.manual_seed(0)
    options = SIZES | FAMILIES[case.family]
    auto_class = transformers.AutoModelForCausalLM
    if case.family in TOWERS:
        options = {"text_config": options, "vision_config": TOWERS[case.family]}
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(transformers.AutoConfig.for_model(case.family, **options))
    for parameter in model.parameters():
        parameter.add_(0.06 * torch.randn_like(parameter))
    model.bfloat16().save_pretrained(folder)
    if case.family.startswith("qwen3_5"):
        add_prediction_head(model, folder / "model.safetensors")
    if case.opener is not None:
        auto_class = getattr(transformers, case.opener)
    return auto_class.from_pretrained(folder, dtype=torch.float32).eval()


def add_prediction_head(model: "transformers.PreTrainedModel", file: Path) -> None:
    """Add the tensors of Qwen 3.5's multi-token prediction, which transformers does not load."""
    width = SIZES["hidden_size"]
    block = model.model.language_model.layers[-1].state_dict()
    shapes = {f"layers.0.{name}": tensor.shape for name, tensor in block.items()}
    shapes["fc.weight"] = (width, 2 * width)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"{norm}.weight"] = (width,)
    head = {f"mtp.{name}": 0.06 * torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    save_file(load_file(file) | head, file, {"format": "pt"})


@torch.no_grad()
def export_case(case: Case, path: Path) -> Expected:
    """Export a tiny random model for this case, and return what vLLM is compared with."""
    model = float_model(case, path.with_suffix(".float"))
    qat.prepare(model, case.plan)
    if case.has_negative_scales:
        qat.initialise(model, [torch.tensor([IDS])])
    else:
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
            "cache_bytes": 2**27,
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
