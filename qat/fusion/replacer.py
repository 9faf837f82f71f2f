"""The policy engine: declared changes to module instances, applied whole and undone on request."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn

from qat.structure.families import find
from qat.utils.tables import generic_name, table

Target = type[nn.Module] | str | nn.Module
"""A class, the name of a class, or one module."""

_LOG = "_qat_policy_log"


@dataclass(frozen=True)
class SubModuleReplacementDescription:
    """Replace the child at `suffix` with `target_module.from_native_module(child, **kwargs)`, or
    with `target_module(child, **kwargs)` if the class has no such method."""

    suffix: str
    target_module: Any
    kwargs: Mapping[str, Any] | None = None
    ignore_if_not_exist: bool = False


@dataclass(frozen=True, repr=False)
class PolicyReport:
    """What a policy changed, and what it left and why, by name."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        outcomes = [*self.changed.items(), *((n, f"left: {why}") for n, why in self.left.items())]
        counts = Counter((generic_name(name), outcome) for name, outcome in outcomes)
        rows = [(name, str(count), outcome) for (name, outcome), count in counts.items()]
        return table(("module", "count", "result"), rows) if rows else "Nothing was changed."


class Replacer:
    """Subclass this, and declare the changes in `module_policy`."""

    model: nn.Module
    """The model at hand, while `module_policy` runs."""

    def module_policy(self) -> None:
        """Call the `append_or_create_*` methods here."""
        raise NotImplementedError

    def append_or_create_submodule_replacement(
        self,
        description: SubModuleReplacementDescription | Sequence[SubModuleReplacementDescription],
        target_key: Target,
    ) -> None:
        descriptions = description if isinstance(description, Sequence) else [description]
        self._steps += [(target_key, "submodule", d.suffix, d) for d in descriptions]

    def append_or_create_method_replacement(
        self, description: Mapping[str, Callable[..., object]], target_key: Target
    ) -> None:
        """`description` maps a method's path to a function that takes its module first."""
        self._steps += [(target_key, "method", *item) for item in description.items()]

    def append_or_create_attribute_replacement(
        self, description: Mapping[str, Any], target_key: Target
    ) -> None:
        """`description` maps an attribute's path to its new value."""
        self._steps += [(target_key, "attribute", *item) for item in description.items()]

    def leave(self, name: str, reason: str) -> None:
        """Say in the report why something stays as it is."""
        self._report.left[name] = reason

    def apply(self, model: nn.Module) -> PolicyReport:
        """Change `model` in place. If this raises, the model is unchanged."""
        self.model, self._report = model, PolicyReport()
        self._steps: list[tuple[Target, str, str, Any]] = []
        self.module_policy()
        before, log = _state(model), []
        try:
            for change in self._changes():
                log.append(change)
                self._report.changed[change.path] = change.label
            if _state(model) != before:
                raise ValueError(
                    f"{type(self).__name__} changes parameters or state-dict keys; a replacement "
                    "must hold the original's very parameters, under the same names"
                )
        except BaseException:
            _revert(model, log, carry_over=False)
            raise
        vars(model).setdefault(_LOG, []).extend(log)
        return self._report

    def _changes(self) -> Iterator["_Change"]:
        names = {module: name for name, module in self.model.named_modules()}
        for target, kind, suffix, value in self._steps:
            if isinstance(target, nn.Module):
                owners = [names[target]] if target in names else []
            else:
                owners = [name for module, name in names.items() if _is_a(module, target)]
            if not owners:
                raise ValueError(f"{type(self).__name__} targets {target}, which this model lacks")
            for owner in owners:
                path = f"{owner}.{suffix}".strip(".")
                if kind != "submodule":
                    yield _set(self.model, path, value, kind == "method")
                elif find(self.model, path) is not None:
                    yield _swap(self.model, path, value)
                elif value.ignore_if_not_exist:
                    self.leave(path, "it does not exist")
                else:
                    raise ValueError(f"{type(self).__name__} replaces {path}, which does not exist")


def undo(model: nn.Module) -> PolicyReport:
    """Revert every policy that was applied to `model`, the last first."""
    log = vars(model).pop(_LOG, [])
    _revert(model, log, carry_over=True)
    return PolicyReport({change.path: "restored" for change in log})


def is_changed(model: nn.Module) -> bool:
    return bool(vars(model).get(_LOG))


@dataclass(frozen=True)
class _Change:
    """By path, so that it survives copying the model and converting its layers."""

    path: str
    label: str
    previous: tuple[object, ...]  # empty if the instance had no value of its own


def _swap(model: nn.Module, path: str, description: SubModuleReplacementDescription) -> _Change:
    old, cls = model.get_submodule(path), description.target_module
    new = getattr(cls, "from_native_module", cls)(old, **description.kwargs or {})
    new.training = old.training
    model.set_submodule(path, new)
    return _Change(path, type(new).__name__, (old,))


def _set(model: nn.Module, path: str, value: Any, is_method: bool) -> _Change:
    try:
        owner, name = _owner(model, path)
        current = getattr(owner, name)
    except AttributeError:
        raise ValueError(f"a policy replaces {path}, which does not exist") from None
    inherited = name not in vars(owner) and not isinstance(getattr(type(owner), name, 0), property)
    label = getattr(value, "__name__", value if isinstance(value, str) else type(value).__name__)
    # Unlike a bound method, a partial survives pickling.
    setattr(owner, name, partial(value, owner) if is_method else value)
    return _Change(path, label, () if inherited and hasattr(type(owner), name) else (current,))


def _revert(model: nn.Module, log: Sequence[_Change], carry_over: bool) -> None:
    """With `carry_over`, an original takes the parameters and children of its replacement."""
    for change in reversed(log):
        owner, name = _owner(model, change.path)
        if not change.previous:
            delattr(owner, name)
            continue
        old, new = change.previous[0], getattr(owner, name)
        if carry_over and isinstance(old, nn.Module) and isinstance(new, nn.Module):
            old.training = new.training
            for table_name in ("_parameters", "_buffers", "_modules"):
                ours, theirs = getattr(old, table_name), getattr(new, table_name)
                if ours.keys() == theirs.keys():
                    ours.update(theirs)
        setattr(owner, name, old)


def _owner(model: nn.Module, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return attrgetter(parent)(model) if parent else model, name


def _is_a(module: nn.Module, target: type[nn.Module] | str) -> bool:
    return any(target in (cls, cls.__name__) for cls in type(module).__mro__)


def _state(model: nn.Module) -> dict[str, int]:
    return {key: id(value) for key, value in model.state_dict(keep_vars=True).items()}
