"""The entry point of `qat`: it runs a subcommand, and turns expected failures into one line."""

import atexit
import difflib
import errno
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from qat.cli.terminal import is_rank_zero

COMMANDS = {
    "train": "quantize a model and win back what rounding loses, or fine-tune too",
    "data": "show samples as a model will see them, with what is learned marked",
    "chat": "talk to a run's quantized model, its float one, or an export",
    "verify": "run an export in its runtime, and compare it with the trained model",
    "eval": "measure perplexity, KL or lm-eval's tasks against the float model",
    "export": "write a trained model for a runtime, or upload an export",
    "formats": "list the number formats, presets and mixes",
    "compare": "measure several formats on one model, or lay runs side by side",
    "calibrate": "choose sparsity, wider formats or a whole plan from measurements",
    "sweep": "train several plans over several seeds, and report each one's gap",
    "classify": "train a quantized image classifier",
    "info": "print versions and the active backends",
}

_OTHER_NAMES = {
    **dict.fromkeys(("quantize", "compress", "oneshot", "run"), "train"),
    **dict.fromkeys(("finetune", "fine-tune", "sft", "lora"), "train --finetune"),
    **dict.fromkeys(("convert", "push", "upload"), "export"),
    **dict.fromkeys(("generate", "inference"), "chat"),
    **dict.fromkeys(("evaluate", "perplexity"), "eval"),
    "resume": "train --resume",
    "env": "info",
}

_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000

_HELP = """\
usage: qat COMMAND [flags]

Quantization-aware training for PyTorch and Hugging Face models.

From your chats to a GGUF file, for llama.cpp or Ollama:
  qat data chats.jsonl --model MODEL
  qat train --finetune --model MODEL --data chats.jsonl --export gguf

From a model on the hub to vLLM:
  qat train --model MODEL --export vllm

Which format suits a model:
  qat compare --model MODEL --formats int4g32,nvfp4,w4a8

Commands:
{commands}

`qat COMMAND --help` lists its flags, and `qat --version` prints the version."""


def program() -> NoReturn:
    """Run this process's own command line, and end the process.

    A command that only looks and prints would spend a third of its time in Python's housekeeping:
    the garbage collector walks torch and transformers again and again while they are imported, and
    they are then taken apart at the exit. Such a command is spared both.
    """
    arguments = sys.argv[1:]
    if arguments[:1] not in (["data"], ["formats"]) and "--dry-run" not in arguments:
        sys.exit(main(arguments))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    statuses: list[int] = []
    atexit.register(_exit_at_once, statuses)  # The handlers that libraries add later run before it.
    statuses.append(main(arguments))
    sys.exit(statuses[0])


def _exit_at_once(statuses: Sequence[int]) -> None:
    """End the process without unloading its modules, if `main` has returned a status."""
    if statuses:
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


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
    """Return the subcommand that the first word names. For any other word, answer and exit."""
    word = next(iter(arguments), "--help")
    if word in COMMANDS:
        return word
    if word in ("--help", "-h", "help"):
        commands = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
        print(_HELP.format(commands=commands))
        raise SystemExit(0)
    if word in ("--version", "-V", "version"):
        from importlib.metadata import version

        print(f"qat {version('qat-toolkit')}")
        raise SystemExit(0)

    advice = "`qat --help` lists them."
    closest = difflib.get_close_matches(word, COMMANDS, n=1, cutoff=0.7)
    if word in _OTHER_NAMES or closest:
        advice = f"Did you mean `qat {_OTHER_NAMES.get(word) or closest[0]}`?"
    print(f"qat: error: there is no command {word!r}. {advice}", file=sys.stderr)
    raise SystemExit(2)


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
