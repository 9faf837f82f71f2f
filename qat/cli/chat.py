"""`qat chat`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import printable
from qat.config.settings import ModelSettings, Seed

if TYPE_CHECKING:
    from qat.tasks.conversation import Conversation

_NEW = "/new"


class ChatSettings(ModelSettings):
    """Talk to a run's quantized model, to its float one, or to both. Each line is a turn; /new
    starts afresh, and Ctrl-D ends."""

    model: str
    """A run's folder, or a saved or packed model."""
    which: Literal["quantized", "float", "both"] = "quantized"
    """Who answers. After --finetune, the float model is the tuned one."""
    reference: str | None = None
    """The float model for a saved one; a run knows its own."""
    system: str | None = None
    """The system prompt."""
    max_tokens: PositiveInt = 512
    """The most in one answer."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """0 always takes the likeliest token."""
    seed: Seed = 0
    """Decides the sampling."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(ChatSettings, "chat", arguments, positional="model")
    set_up_process()
    import torch

    from qat.conversion.modes import evaluating
    from qat.pipeline.managed import placement_for_reading
    from qat.runs.finished import Finished
    from qat.tasks.causal_lm import CausalLM
    from qat.tasks.conversation import Conversation

    saved = Finished(settings, settings.reference)
    if not isinstance(saved.task, CausalLM):
        raise ValueError("qat chat is for causal language models")
    models = {} if settings.which == "quantized" else {"float": saved.reference}
    models |= {} if settings.which == "float" else {"quantized": saved.model}
    if None in models.values():
        raise ValueError(f"{settings.model} does not know its float model; name it as --reference")
    talks = {
        name: Conversation(
            model=model,
            tokenizer=saved.processor,
            system=settings.system,
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
        )
        for name, model in models.items()
    }
    memory = saved.placement.layout.memory // len(talks)
    placement = placement_for_reading(saved.placement.device, memory)
    with ExitStack() as stack:
        for talk in talks.values():
            stack.enter_context(placement.whole(talk.model))
            stack.enter_context(evaluating(talk.model))
        torch.manual_seed(settings.seed)
        for line in _lines():
            _answer(line, talks)


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (`input` then has editing and a history)
        print(f"{_NEW} starts afresh, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " * typed).strip():
                yield line


def _answer(line: str, talks: Mapping[str, "Conversation"]) -> None:
    for name, talk in talks.items():
        if line == _NEW:
            talk.turns.clear()
            continue
        print(f"{name}: " * (len(talks) > 1), end="", flush=True)
        try:
            talk.reply(line, lambda piece: print(printable(piece), end="", flush=True))
        except (ValueError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(f" (this turn is left out: {str(error) or 'interrupted'})", end="")
        print()
