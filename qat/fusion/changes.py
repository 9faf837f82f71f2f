"""Single changes to a model's modules, each recorded so that it can be reverted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Change:
    """One replaced submodule, method or attribute.

    It is recorded by path, so that it survives copying the model and converting its layers.
    """

    path: str
    label: str
    """What a report calls the new value."""
    previous: object
    was_inherited: bool = False
    """Whether the previous value was the class's, so that reverting deletes the instance's."""


def replace_submodule(model: nn.Module, path: str, replacement: nn.Module) -> Change:
    original = model.get_submodule(path)
    replacement.training = original.training
    model.set_submodule(path, replacement)
    return Change(path, type(replacement).__name__, original)


def replace_method(model: nn.Module, path: str, function: Callable[..., object]) -> Change:
    """Replace a method of one instance by `function`, which takes that instance first."""
    owner, _ = _existing_owner(model, path)
    # Unlike a bound method, a partial survives pickling.
    return _replace(model, path, partial(function, owner), _label(function))


def replace_attribute(model: nn.Module, path: str, value: object) -> Change:
    return _replace(model, path, value, _label(value))


def revert(model: nn.Module, changes: Sequence[Change], keep_state: bool) -> None:
    """Revert `changes`, the last first.

    With `keep_state`, each original module takes the parameters and children of its replacement,
    which may have been trained or converted since.
    """
    for change in reversed(changes):
        owner, name = _owner(model, change.path)
        if change.was_inherited:
            delattr(owner, name)
            continue
        original = change.previous
        replacement = getattr(owner, name)
        if keep_state and isinstance(original, nn.Module) and isinstance(replacement, nn.Module):
            _take_state(original, replacement)
        setattr(owner, name, original)


def _replace(model: nn.Module, path: str, value: object, label: str) -> Change:
    owner, name = _existing_owner(model, path)
    previous = getattr(owner, name)
    was_inherited = (
        name not in vars(owner)
        and hasattr(type(owner), name)
        and not isinstance(getattr(type(owner), name), property)
    )
    setattr(owner, name, value)
    if was_inherited:
        return Change(path, label, None, was_inherited=True)
    return Change(path, label, previous)


def _label(value: object) -> str:
    if isinstance(value, str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _take_state(original: nn.Module, replacement: nn.Module) -> None:
    original.training = replacement.training
    for registry in ("_parameters", "_buffers", "_modules"):
        original_entries = getattr(original, registry)
        replacement_entries = getattr(replacement, registry)
        if original_entries.keys() == replacement_entries.keys():
            original_entries.update(replacement_entries)


def _existing_owner(model: nn.Module, path: str) -> tuple[Any, str]:
    """Do as `_owner`, and refuse a path that leads to nothing."""
    try:
        attrgetter(path)(model)
    except AttributeError:
        raise ValueError(f"a policy replaces {path}, which does not exist") from None
    return _owner(model, path)


def _owner(model: nn.Module, path: str) -> tuple[Any, str]:
    """Return the object that holds the last part of `path`, and that part."""
    parent, _, name = path.rpartition(".")
    if not parent:
        return model, name
    return attrgetter(parent)(model), name
