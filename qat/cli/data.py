"""`qat data`: shows samples as the model will see them, with the learned tokens marked."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import NonNegativeInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import printable
from qat.config.base import Location
from qat.config.settings import DataSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.data.preview import Preview, Shown, Stretch

_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"


class PreviewSettings(DataSettings):
    """Show samples as --finetune will learn them, and count what is cut or dropped.

    It takes the data flags of `qat train`, and opens only the model's config and tokenizer.
    """

    chosen = {"seq_len": "chosen to keep the samples whole"}

    data: Location
    """A file, folder, glob or hub data set."""
    samples: NonNegativeInt = 3
    """How many samples to show."""
    all: bool = False
    """Check and count local files whole, not only their first 2,000 samples or 300,000 tokens."""


def run(arguments: Sequence[str]) -> None:
    """Print the samples, the counts, and advice on `--seq-len`."""
    settings = parse(PreviewSettings, "data", arguments, positional="data")
    set_up_process()
    from qat.config.options import data_options
    from qat.config.source import SourceModel
    from qat.data.corpus import DOCUMENTS
    from qat.data.lengths import context_of, fitting_length
    from qat.data.preview import preview
    from qat.tasks.causal_lm import CausalLM

    options = replace(data_options(settings), first_part_only=not settings.all)
    source = SourceModel(settings)
    if not isinstance(source.task, CausalLM):
        raise ValueError(f"qat data is for language models, and this one is for {source.task_name}")
    config = source.pretrained.config
    tokenizer = source.processor
    if "seq_len" not in settings.model_fields_set:
        options = replace(options, seq_len=fitting_length(options, config, tokenizer))

    data = preview(options, config, tokenizer, settings.samples)
    if not data.counts["learned tokens"]:
        dropped = "; ".join(f"{name}: {count:,}" for name, count in _nonzero_counts(data).items())
        raise ValueError(f"{settings.data} holds nothing to learn ({dropped or 'it is empty'})")
    for number, sample in enumerate(data.samples, 1):
        length = f"{sample.tokens:,} tokens"
        if not data.complete and number == data.counts[DOCUMENTS]:
            length += " in the part that was read"
        print(f"\n--- Sample {number}, {length}; the loss is on [[this]] ---")
        print(_marked_sample(sample, options.seq_len))
    print(f"\n{_counts_table(data)}")

    print(f"\nThis is what --finetune learns, in sequences of up to {options.seq_len:,} tokens.")
    longest = data.longest_whole
    if longest > context_of(config):
        print(f"The longest sample has {longest:,}, which is more than the model takes.")
    elif longest > options.seq_len:
        samples = "all samples" if data.complete else "the samples that were read"
        print(f"--seq-len {longest} keeps {samples} whole.")
    if not data.complete and not options.source().is_on_hub():
        print("Only the start of the data was read. Add --all to check and count the rest.")


def _nonzero_counts(data: "Preview") -> dict[str, int]:
    return {name: count for name, count in data.counts.items() if count > 0}


def _counts_table(data: "Preview") -> str:
    rows = []
    for name, count in _nonzero_counts(data).items():
        if name == "documents":
            name = "samples"
        rows.append([name, f"{count:,}"])
    title = "In all" if data.complete else "In the part that was read"
    return table([title, ""], rows)


def _marked_sample(sample: "Shown", seq_len: int) -> str:
    """Return a sample's text, with marks on what is learned and on where it is cut."""
    sequences = ["".join(map(_marked_stretch, sequence)) for sequence in sample.sequences]
    text = f"\n--- cut at --seq-len {seq_len} ---\n".join(sequences)
    hidden_tokens = sample.tokens - seq_len * len(sequences)
    if hidden_tokens > 0:
        text += f"\n--- and {hidden_tokens:,} more tokens ---"
    return text


def _marked_stretch(stretch: "Stretch") -> str:
    text = printable(stretch.text)
    if not stretch.learned:
        return text
    if sys.stdout.isatty():
        return f"{_GREEN}[[{text}]]{_RESET}"
    return f"[[{text}]]"
