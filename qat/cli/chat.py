"""`qat chat`: a conversation in the terminal with a quantized model, its float one, or both."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import printable
from qat.config.base import Location, NonNegative, Seed
from qat.config.settings import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from qat.runs.finished import Finished
    from qat.tasks.conversation import Conversation

_NEW = "/new"


class ChatSettings(ModelSettings):
    """Talk to a run's quantized model, to its float one, or to both. Each line is a turn; /new
    starts afresh, and Ctrl-D ends."""

    model: Location
    """A run's folder, or a saved or packed model."""
    which: Literal["quantized", "float", "both"] = "quantized"
    """Which model answers. After --finetune, the float model is the tuned one."""
    reference: Location | None = None
    """The float model for a saved one; a run knows its own."""
    system: str | None = None
    """The system prompt."""
    max_tokens: PositiveInt = 512
    """The most tokens in one answer."""
    temperature: NonNegative = 0.0
    """0 always takes the likeliest token."""
    seed: Seed = 0
    """The seed for sampling."""


def run(arguments: Sequence[str]) -> None:
    """Answer each line of the standard input, until that ends."""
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
    conversations = {
        name: Conversation(
            model=model,
            tokenizer=saved.processor,
            system=settings.system,
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
        )
        for name, model in _chosen_models(settings, saved).items()
    }
    memory_of_each = saved.placement.layout.memory // len(conversations)
    placement = placement_for_reading(saved.placement.device, memory_of_each)
    with ExitStack() as stack:
        for conversation in conversations.values():
            stack.enter_context(placement.whole(conversation.model))
            stack.enter_context(evaluating(conversation.model))
        torch.manual_seed(settings.seed)
        for line in _user_lines():
            _answer(line, conversations)


def _chosen_models(settings: ChatSettings, saved: "Finished") -> dict[str, "PreTrainedModel"]:
    """Return the models that `--which` asks for, by the name under which each answers."""
    models = {}
    if settings.which != "quantized":
        if saved.reference is None:
            raise ValueError(
                f"{settings.model} does not know its float model; name it as --reference"
            )
        models["float"] = saved.reference
    if settings.which != "float":
        models["quantized"] = saved.model
    return models


def _user_lines() -> Iterator[str]:
    """Yield the lines of the standard input that are not blank. A terminal gets a prompt."""
    prompt = ""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (`input` then has editing and a history)
        print(f"{_NEW} starts afresh, and Ctrl-D ends.", file=sys.stderr)
        prompt = "> "
    with suppress(EOFError):
        while True:
            line = input(prompt).strip()
            if line:
                yield line


def _answer(line: str, conversations: Mapping[str, "Conversation"]) -> None:
    """Print each model's reply. In a terminal, a failed or interrupted turn is only dropped."""
    for name, conversation in conversations.items():
        if line == _NEW:
            conversation.turns.clear()
            continue
        if len(conversations) > 1:
            _print_at_once(f"{name}: ")
        try:
            conversation.reply(line, _print_at_once)
        except (ValueError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(f" (this turn is left out: {str(error) or 'interrupted'})", end="")
        print(flush=True)


def _print_at_once(text: str) -> None:
    print(printable(text), end="", flush=True)
