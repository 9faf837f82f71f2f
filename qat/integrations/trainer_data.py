"""A trainer's calibration data: rows of its data set, or its model's answers to its prompts."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from qat.conversion.modes import eval_mode
from qat.structure.stacks import outermost_pretrained
from qat.utils.batches import Inputs, unpadded_rows

if TYPE_CHECKING:
    from transformers import TrainingArguments

# The calibration tokens that an image or a sound counts for.
_TOKENS_WITHOUT_TEXT = 256
_PROMPTS_AT_ONCE = 16
_LONGEST_ANSWER = 512


def makes_rollouts(args: "TrainingArguments") -> bool:
    """Return whether the trainer learns from its model's own answers, as GRPO and RLOO do."""
    return hasattr(args, "num_generations")


def calibration_rows(
    model: nn.Module,
    loader: DataLoader[Any],
    processor: Any,
    args: "TrainingArguments",
    tokens: int,
) -> list[Inputs]:
    """Return unpadded rows like those that the trainer learns from, of about `tokens` in all."""
    if makes_rollouts(args):
        batches = _answered_prompts(model, loader, processor, args)
    else:
        batches = _collated_rows(model, loader, args)
    rows = []
    tokens_read = 0
    for batch in batches:
        for row in unpadded_rows(batch):
            rows.append(row)
            tokens_read += token_count(row)
        if tokens_read >= tokens:
            break
    return rows


def token_count(row: Inputs) -> int:
    """Return how many calibration tokens a row counts for."""
    if "input_ids" in row:
        return row["input_ids"].numel()
    return _TOKENS_WITHOUT_TEXT


def _collated_rows(
    model: nn.Module, loader: DataLoader[Any], args: "TrainingArguments"
) -> Iterator[Inputs]:
    base = outermost_pretrained(model) or model
    input_names = inspect.signature(type(base).forward).parameters
    for batch in _shuffled(loader, 1, loader.collate_fn, args.seed):
        if not isinstance(batch, Mapping) or not batch.keys() & input_names.keys():
            raise ValueError("this trainer's batches hold none of the model's inputs")
        yield {name: value for name, value in batch.items() if name in input_names}


def _answered_prompts(
    model: Any, loader: DataLoader[Any], processor: Any, args: Any
) -> Iterator[Inputs]:
    """Yield the text of prompts, each with an answer that the model samples now."""
    tokenizer = getattr(processor, "tokenizer", processor)
    for examples in _shuffled(loader, _PROMPTS_AT_ONCE, list, args.seed):
        prompts = [_prompt_ids(example, tokenizer, args) for example in examples]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        with eval_mode(model):
            ids = model.generate(
                **inputs.to(args.device),
                do_sample=True,
                temperature=args.temperature,
                max_new_tokens=min(args.max_completion_length or _LONGEST_ANSWER, _LONGEST_ANSWER),
                eos_token_id=tokenizer.eos_token_id,
                pad_token_id=tokenizer.pad_token_id,
                use_cache=True,
            )
        batch = _without_tails(ids.cpu(), inputs["attention_mask"].cpu(), tokenizer.eos_token_id)
        yield broadcast_object_list([batch])[0]  # Each process has sampled other answers.


def _prompt_ids(example: Mapping[str, Any], tokenizer: Any, args: Any) -> Sequence[int]:
    if "prompt" not in example:
        raise ValueError("the stages calibrate on answers to a column 'prompt', and there is none")
    prompt = example["prompt"]
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    options = getattr(args, "chat_template_kwargs", None) or {}
    chat = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **options)
    return chat["input_ids"]


def _without_tails(ids: Tensor, prompt_mask: Tensor, end: int) -> dict[str, Tensor]:
    """Return a batch of generated `ids` whose mask leaves out what follows each answer's `end`."""
    is_end = ids[:, prompt_mask.shape[1] :] == end
    ends_before = is_end.cumsum(1) - is_end.long()
    mask = torch.cat((prompt_mask, (ends_before == 0).to(prompt_mask)), 1)
    return {"input_ids": ids, "attention_mask": mask}


def _shuffled(
    loader: DataLoader[Any], batch_size: int, collate: Callable[..., Any], seed: int
) -> Iterable[Any]:
    """Return a new loader of the same data, since the trainer's is in the middle of an epoch."""
    return DataLoader(
        loader.dataset,
        batch_size=batch_size,
        shuffle=not isinstance(loader.dataset, IterableDataset),
        collate_fn=collate,
        generator=torch.Generator().manual_seed(seed),
    )
