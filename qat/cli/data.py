"""`qat data`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import NonNegativeInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import printable
from qat.config.settings import DataSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.data.preview import Shown, Stretch


class PreviewSettings(DataSettings):
    """Show samples as --finetune will learn them, and count what is cut or dropped.

    It takes the data flags of `qat train`, and opens only the model's config and tokenizer.
    """

    data: str
    """A file, folder, glob or hub data set."""
    samples: NonNegativeInt = 3
    """How many to show."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(PreviewSettings, "data", arguments, positional="data")
    set_up_process()
    from qat.config.options import data_options
    from qat.config.source import SourceModel
    from qat.data.lengths import context_of, fitting_length
    from qat.data.preview import preview
    from qat.tasks.causal_lm import CausalLM

    options = data_options(settings)
    source = SourceModel(settings)
    if not isinstance(source.task, CausalLM):
        raise ValueError(f"qat data is for language models, and this one is for {source.task_name}")
    config = source.pretrained.config
    tokenizer = source.processor
    if "seq_len" not in settings.model_fields_set:
        options = replace(options, seq_len=fitting_length(options, config, tokenizer))
    found = preview(options, config, tokenizer, settings.samples)
    if not found.counts["learned tokens"]:
        dropped = "; ".join(f"{name}: {count:,}" for name, count in (+found.counts).items())
        raise ValueError(f"{settings.data} holds nothing to learn ({dropped or 'it is empty'})")
    for number, sample in enumerate(found.samples, 1):
        print(f"\n--- Sample {number}, {sample.tokens:,} tokens; the loss is on [[this]] ---")
        print(_marked(sample, options.seq_len))
    names = {"documents": "samples"}
    rows = [[names.get(name, name), f"{count:,}"] for name, count in (+found.counts).items()]
    print(f"\n{table(['In all' if found.complete else 'In the part that was read', ''], rows)}")
    print(f"\nThis is what --finetune learns, in sequences of up to {options.seq_len:,} tokens.")
    if found.longest_whole > context_of(config):
        print(
            f"The longest sample has {found.longest_whole:,}, which is more than the model takes."
        )
    elif found.longest_whole > options.seq_len:
        print(f"--seq-len {found.longest_whole} keeps all samples whole.")


def _marked(sample: "Shown", length: int) -> str:
    text = f"\n--- cut at --seq-len {length} ---\n".join(
        "".join(map(_stretch, sequence)) for sequence in sample.sequences
    )
    hidden = sample.tokens - length * len(sample.sequences)
    return text + (f"\n--- and {hidden:,} more tokens ---" if hidden > 0 else "")


def _stretch(stretch: "Stretch") -> str:
    text = printable(stretch.text)
    if not stretch.learned:
        return text
    return f"\x1b[32m[[{text}]]\x1b[0m" if sys.stdout.isatty() else f"[[{text}]]"
