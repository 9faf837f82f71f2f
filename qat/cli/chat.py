"""`qat chat`: a conversation in the terminal with a quantized model, its float one, or both."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from pydantic import PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import printable
from qat.config.base import Location, NonNegative, Seed
from qat.config.settings import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from qat.runs.finished import Finished
    from qat.tasks.conversation import Conversation
    from qat.verification.chats import LlamaConversation

AnyConversation: TypeAlias = "Conversation | LlamaConversation"
_NEW = "/new"
_NO_LANGUAGE_MODEL = "qat chat is for causal language models"


class ChatSettings(ModelSettings):
    """Talk to a run's quantized model, to its float one, or to both. Each line is a turn; /new
    starts afresh, and Ctrl-D ends."""

    model: Location
    """A run's folder, a saved model, or an export."""
    trained: Location | None = None
    """For an export: the run or the saved model that it was made from, if that has moved."""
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

    from qat.utils.staging import unwinding_on_sigterm
    from qat.verification.opening import is_export

    with unwinding_on_sigterm(), ExitStack() as stack:  # A runtime's server goes with us.
        if is_export(settings.model):
            conversations = _with_export(settings, stack)
        elif settings.trained is not None:
            raise ValueError(f"--trained goes with an export, and {settings.model} is none")
        else:
            conversations = _with_saved(settings, stack)
        torch.manual_seed(settings.seed)
        for line in _user_lines():
            _answer(line, conversations)


def _with_saved(settings: ChatSettings, stack: ExitStack) -> dict[str, AnyConversation]:
    """Begin a conversation with each chosen model of a run. They are ready until `stack` ends."""
    from qat.conversion.modes import evaluating
    from qat.pipeline.managed import placement_for_reading
    from qat.runs.finished import Finished
    from qat.tasks.causal_lm import CausalLM
    from qat.tasks.conversation import Conversation

    saved = Finished(settings, settings.reference)
    if not isinstance(saved.task, CausalLM):
        raise ValueError(_NO_LANGUAGE_MODEL)
    models = _chosen_models(settings, saved)
    options = settings.system, settings.max_tokens, settings.temperature
    memory_of_each = saved.placement.layout.memory // len(models)
    placement = placement_for_reading(saved.placement.device, memory_of_each)
    conversations: dict[str, AnyConversation] = {}
    for name, model in models.items():
        conversations[name] = Conversation(model, saved.processor, *options)
        stack.enter_context(placement.whole(model))
        stack.enter_context(evaluating(model))
    return conversations


def _with_export(settings: ChatSettings, stack: ExitStack) -> dict[str, AnyConversation]:
    """Begin a conversation with an export. Its run gives the float model, if that is asked for."""
    from qat.verification.opening import confirm_weights, trained_folder

    def with_trained(which: str) -> dict[str, AnyConversation]:
        trained = trained_folder(Path(settings.model), settings.trained)
        if which != "float":
            confirm_weights(settings, trained)
        changes = {"model": str(trained), "which": which}
        return _with_saved(settings.model_copy(update=changes), stack)

    if settings.which == "float":
        return with_trained("float")
    quantized = _in_runtime(settings, stack)
    if quantized is None:
        return with_trained(settings.which)
    if settings.which == "both":
        return with_trained("float") | {"quantized": quantized}
    return {"quantized": quantized}


def _in_runtime(settings: ChatSettings, stack: ExitStack) -> "AnyConversation | None":
    """Begin a conversation in the export's own runtime, if there is one here that can hold it."""
    from qat.data.templates import use_chat_template
    from qat.exporters.exporting import exporter_for
    from qat.storage.processors import load_processor
    from qat.tasks.causal_lm import CausalLM
    from qat.tasks.choosing import task_of
    from qat.tasks.conversation import Conversation
    from qat.verification import chats
    from qat.verification.opening import in_runtime
    from qat.verification.served import Served

    path = Path(settings.model)
    options = settings.system, settings.max_tokens, settings.temperature
    if path.is_file() and chats.has_llama_server():
        if settings.tokenizer or settings.chat_template:
            raise ValueError("a GGUF file has its own tokenizer and template; name no others")
        exporter_for("gguf")  # This refuses a missing library.
        address = stack.enter_context(chats.llama_server(path))
        return chats.LlamaConversation(address, chats.has_chat_template(path), *options)

    model = in_runtime(settings)
    if model is None:
        return None
    if not getattr(model, "writes_text", isinstance(task_of(model), CausalLM)):
        raise ValueError(_NO_LANGUAGE_MODEL)
    place = settings.tokenizer or settings.model
    tokenizer = load_processor(place, "AutoTokenizer", settings.trust_remote_code)
    if settings.chat_template is not None:
        use_chat_template(tokenizer, settings.chat_template)
    if isinstance(model, Served):
        return chats.ServedConversation(model, tokenizer, *options)
    return Conversation(model, tokenizer, *options)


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


def _answer(line: str, conversations: Mapping[str, AnyConversation]) -> None:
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
