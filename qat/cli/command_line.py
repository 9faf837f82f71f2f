"""The entry point of `qat`: it runs a subcommand, and turns expected failures into one line."""

import argparse
import errno
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qat.cli.terminal import is_rank_zero

COMMANDS = {
    "train": "quantize a model and win back what rounding loses; --finetune also fine-tunes it",
    "data": "show samples as a model will see them, with the learned tokens marked",
    "eval": "measure perplexity, KL or lm-eval's tasks against the float model",
    "chat": "talk to a run's quantized model, its float one, or both",
    "calibrate": "choose sparsity, wider formats or a whole plan from measurements",
    "compare": "measure several formats on one model, or lay runs side by side",
    "sweep": "train several plans beside a float baseline, and report each gap over seeds",
    "export": "write a trained model for a runtime",
    "verify": "run an export in llama.cpp, vLLM or transformers, and compare it with the model",
    "classify": "train a quantized image classifier",
    "formats": "list the number formats and presets",
    "info": "print versions and the active backends",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `qat` command line.

    Args:
        argv: What follows `qat`; by default the process's own arguments.

    Returns:
        The exit status. An expected failure is printed in one line and gives 1, unless
        `--traceback` lets it be raised.
    """
    if argv is None:
        argv = sys.argv[1:]
    shows_traceback = "--traceback" in argv
    arguments = [argument for argument in argv if argument != "--traceback"]
    command = _parse_command(arguments)
    try:
        with _logging_to_stderr():
            module = importlib.import_module(f"qat.cli.{command}")
            return module.run(arguments[1:]) or 0
    except KeyboardInterrupt:
        print("qat: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        message = _explanation(error)
        if shows_traceback or message is None:
            raise
        print(f"qat: error: {message}", file=sys.stderr)
        return 1


def _parse_command(arguments: Sequence[str]) -> str:
    """Return the subcommand that the first word names. Without one, print the help and exit."""
    parser = argparse.ArgumentParser(
        prog="qat",
        description="Quantization-aware training for PyTorch and Hugging Face models.",
        epilog="`qat COMMAND --help` lists its flags. --traceback shows where an error arose.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser.parse_args(arguments[:1] or ["--help"]).command


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show the package's log for the length of the block. Other ranks than 0 show only errors."""
    logger = logging.getLogger("qat")
    handler = logging.StreamHandler()
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_rank_zero() else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)


def _explanation(error: Exception) -> str | None:
    """Return one line for an expected failure, or None for what may be a bug.

    Other libraries' errors are known by their names and texts, which needs no import of them.
    """
    text = str(error).strip().split("\n")[0]
    kind = type(error).__name__
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in text:
        return "the disk is full; what was finished is kept, so make room and run again or --resume"
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return (
            "out of memory; try a lower --max-memory, a smaller --micro-batch-size or --seq-len, "
            "--trainable scales, or --parallel fsdp"
        )
    if "closed by peer" in text or "reset by peer" in text or "Dist" in kind:
        return f"another process has ended; --resume goes on from the last checkpoint ({text})"
    if isinstance(error, ValueError | OSError) or "Safetensor" in kind:
        return text
    return None
