"""The text of `qat COMMAND --help`: the common jobs, their flags, and then the rest in groups."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

from qat.config.base import Settings, as_flags, flag_of


class _Lead(NamedTuple):
    """What comes first in a command's help."""

    jobs: dict[str, str]
    """The command line for each common job."""
    flags: str = ""
    """The settings that those jobs need. Those that are in no group follow them."""


_LEADS = {
    "train": _Lead(
        {
            "Teach a model your chats, and get a GGUF file for llama.cpp or Ollama": (
                "qat train --finetune --model HuggingFaceTB/SmolLM2-135M-Instruct \\\n"
                "    --data chats.jsonl --export gguf --output runs/chat"
            ),
            "Quantize a model from the hub for vLLM, which needs no data": (
                "qat train --model Qwen/Qwen3-0.6B --export vllm --output runs/qwen"
            ),
            "See the formats, memory, disk and time of a run, without starting it": (
                "qat train --model Qwen/Qwen3-8B --weights w4a16 --time 2h --dry-run"
            ),
            "Go on with a run that was stopped": "qat train --resume runs/qwen",
        },
        "model data finetune export weights inputs output effort train_tokens time dry_run resume",
    ),
    "data": _Lead(
        {"See what --finetune would learn": "qat data chats.jsonl --model Qwen/Qwen3-0.6B"},
        "data model all seq_len learn_prompts",
    ),
    "eval": _Lead(
        {
            "Score a run on other text": "qat eval runs/chat --eval-data test.txt",
            "Score it on lm-eval's tasks": "qat eval runs/chat --tasks arc_easy --limit 200",
            "See what rounding alone loses": "qat eval Qwen/Qwen3-0.6B --weights q4_k_m",
        },
        "model eval_data tasks limit weights inputs",
    ),
    "chat": _Lead(
        {
            "Talk to a run's model beside the float one": "qat chat runs/chat --which both",
            "Talk to an export, in its runtime": "qat chat runs/chat/model.gguf",
        },
        "model",
    ),
    "calibrate": _Lead(
        {
            "Find the best formats for 4 bits a weight, as a plan for `qat train`": (
                "qat calibrate budget --model Qwen/Qwen3-0.6B --bits 4"
            ),
        },
        "kind model data",
    ),
    "compare": _Lead(
        {
            "See which format suits a model, before any training": (
                "qat compare --model Qwen/Qwen3-0.6B --formats int4g32,nvfp4,w4a8"
            ),
            "Lay finished runs side by side": "qat compare runs/a runs/b",
        },
        "model formats data output",
    ),
    "sweep": _Lead(
        {
            "Train two formats with three seeds each": (
                "qat sweep --plans int4g32,nvfp4 --data train.txt --steps 200"
            ),
        },
        "plans model data steps output dry_run resume",
    ),
    "export": _Lead(
        {
            "Write a finished run for another runtime that holds its formats": (
                "qat export runs/qwen --format mlx --output qwen-mlx"
            ),
            "Upload an export": "qat export runs/qwen/vllm --push-to-hub qwen-int4",
        }
    ),
    "verify": _Lead({"Check each export of a run in its runtime": "qat verify runs/chat"}),
}

_GROUPS = {
    "The model": "model base_model revision task tokenizer chat_template trust_remote_code",
    "The data": "data data_config data_split encoding shuffle text_column prompt_column "
    "learn_prompts seq_len",
    "Text that the model writes itself": "mix sample_tokens own_answers answer_tokens sampler",
    "Formats": "weights inputs grads kv kv_window rotation plan exclude share_scales sparsity "
    "ranking high_format high_ratio",
    "The export": "export target_size push_to_hub public",
    "Stages and calibration": "stages effort time calibration_tokens fisher_tokens smoothing "
    "reconstruct_steps",
    "What is learned": "finetune loss teacher retain continue_from from_scratch trainable "
    "lora_rank train_embeddings",
    "Steps and the optimizer": "train_tokens steps epochs qat_steps batch_size lr lr_rule lr_scale "
    "warmup weight_decay max_grad_norm optimizer seed",
    "Evaluation and logs": "eval_data eval_config eval_split eval_len eval_windows eval_every "
    "monitor_every log_with",
    "Devices, memory and speed": "device max_memory parallel tp_size micro_batch_size "
    "mixed_precision activation_checkpointing cache_teacher compile policies low_bit_products "
    "backend",
    "Checkpoints": "checkpoint_minutes checkpoint_every stop_after",
}

# What stands for a flag's value, where neither its type nor the last word of its name would do.
_VALUES = {
    **dict.fromkeys(("weights", "inputs", "grads", "kv"), "FORMAT"),
    **dict.fromkeys(("max_memory", "target_size"), "SIZE"),
    **dict.fromkeys(("continue_from", "trained"), "RUN"),
    "export": "RUNTIME,...",
    "output": "PATH",
    "push_to_hub": "REPO",
    "time": "TIME",
}
_FOR_EVERY_COMMAND = {
    "--config FILE": "A YAML file of any of these settings; flags win.",
    "--traceback": "Show where an error arose.",
}
_MOST_FLAGS_IN_ONE_LIST = 20
_WIDEST = 100
_FLAG_COLUMNS = 28


def help_text(cls: type[Settings], command: str, positional: str) -> str:
    """Return a command's help. `positional` is the setting that may come first, with no flag."""
    width = min(max(shutil.get_terminal_size().columns - 1, 60), _WIDEST)
    lead = _LEADS.get(command, _Lead({}))
    usage = " ".join(filter(None, ["usage: qat", command, positional.upper(), "[flags]"]))
    paragraphs = [usage, textwrap.fill(" ".join(str(cls.__doc__).split()), width)]
    for job, line in lead.jobs.items():
        paragraphs.append(f"{textwrap.fill(job, width - 1)}:\n{textwrap.indent(line, '  ')}")

    for title, names in _grouped(cls, lead.flags.split()):
        rows = {_invocation(cls, name): _description(cls, name) for name in names}
        paragraphs.append(_section(title, rows, width))
    paragraphs.append(_section("For every command", _FOR_EVERY_COMMAND, width))
    return "\n\n".join(paragraphs)


def _grouped(cls: type[Settings], leading: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each section's title and settings. Every setting is in exactly one."""
    others = [name for name in cls.model_fields if name not in (*leading, *cls.hidden)]
    if len(cls.model_fields) <= _MOST_FLAGS_IN_ONE_LIST:
        yield "Flags", [*leading, *others]
        return
    in_groups = " ".join(_GROUPS.values()).split()
    yield "Common flags", [*leading, *(name for name in others if name not in in_groups)]
    for title, group in _GROUPS.items():
        names = [name for name in group.split() if name in others]
        if names:
            yield title, names


def _section(title: str, rows: dict[str, str], width: int) -> str:
    lines = [f"{title}:"]
    indent = " " * _FLAG_COLUMNS
    for invocation, description in rows.items():
        first = f"  {invocation}  ".ljust(_FLAG_COLUMNS)
        if len(first) > _FLAG_COLUMNS:
            lines.append(first.rstrip())
            first = indent
        lines += textwrap.wrap(
            description,
            width,
            initial_indent=first,
            subsequent_indent=indent,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _invocation(cls: type[Settings], name: str) -> str:
    """Return a flag as it is typed, with its choices or a word that stands for its value."""
    field = cls.model_fields[name]
    if field.annotation is bool:
        if field.default:
            return f"--[no-]{flag_of(name).removeprefix('--')}"
        return flag_of(name)
    choices = _choices(field.annotation)
    if choices:
        return f"{flag_of(name)} {'|'.join(choices)}"
    if name in _VALUES:
        return f"{flag_of(name)} {_VALUES[name]}"
    if get_origin(field.annotation) is list:
        return f"{flag_of(name)} A,B"
    if _is_number(field.annotation):
        return f"{flag_of(name)} N"
    return f"{flag_of(name)} {name.rpartition('_')[2].upper()}"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _is_number(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_is_number, get_args(annotation)))


def _description(cls: type[Settings], name: str) -> str:
    field = cls.model_fields[name]
    text = " ".join(str(field.description).split())
    if field.is_required():
        return f"{text} (required)"
    if name in cls.chosen:
        return f"{text} (default: {cls.chosen[name]})"
    if field.default is True:
        return f"{text} (default: on)"
    if field.default is None or field.default is False or field.default == []:
        return text
    return f"{text} (default: {as_flags({name: field.default})[1]})"
