"""The `qat` command. Nothing heavy is imported until a command runs."""

import argparse
import errno
import importlib
import logging
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "quantize a model and win back what rounding loses; --finetune also teaches it",
    "data": "show samples as a model will see them, with the learned tokens marked",
    "eval": "measure perplexity, KL or lm-eval's tasks against the float model",
    "chat": "talk to a run's quantized model, its float one, or both",
    "calibrate": "choose sparsity, wider formats or a whole plan from measurements",
    "compare": "measure several formats on one model, as a table and an HTML page",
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
    arguments = list(sys.argv[1:] if argv is None else argv)
    traceback = "--traceback" in arguments
    arguments = [argument for argument in arguments if argument != "--traceback"]
    parser = argparse.ArgumentParser(
        prog="qat",
        description="Quantization-aware training for PyTorch and Hugging Face models.",
        epilog="`qat COMMAND --help` lists its flags. --traceback shows where an error arose.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command

    handler, logger = logging.StreamHandler(), logging.getLogger("qat")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        return importlib.import_module(f"qat.cli.{command}").run(arguments[1:]) or 0
    except KeyboardInterrupt:
        print("qat: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if traceback or (message := _expected(error)) is None:
            raise
        print(f"qat: error: {message}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _expected(error: Exception) -> str | None:
    """One line for a failure that is not a bug."""
    text = str(error).strip().split("\n")[0]
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in text:
        return "the disk is full; what was finished is kept, so make room and run again or --resume"
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return (
            "out of memory; try a lower --max-memory, a smaller --micro-batch-size or --seq-len, "
            "--trainable scales, or --parallel fsdp"
        )
    if (
        any(sign in text for sign in ("closed by peer", "reset by peer"))
        or "Dist" in type(error).__name__
    ):
        return f"another process has ended; --resume goes on from the last checkpoint ({text})"
    return (
        text
        if isinstance(error, ValueError | OSError) or "Safetensor" in type(error).__name__
        else None
    )
