"""`Replacer`: a policy declares changes to modules, which apply all or none and can be undone."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from qat.fusion.changes import Change, replace_attribute, replace_method, replace_submodule, revert
from qat.structure.families import find
from qat.utils.tables import generic_name, table

Target = type[nn.Module] | str | nn.Module
"""The modules that a change applies to: a class, the name of a class, or one module."""

_LOG = "_qat_policy_log"  # the attribute of a model that lists its changes


@dataclass(frozen=True)
class SubModuleReplacementDescription:
    """Says which child of a target to replace, and by what.

    The child at `suffix` becomes `target_module.from_native_module(child, **kwargs)`, or
    `target_module(child, **kwargs)` if the class has no such method.
    """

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
        outcomes = list(self.changed.items())
        outcomes += [(name, f"left: {reason}") for name, reason in self.left.items()]
        if not outcomes:
            return "Nothing was changed."
        counts = Counter((generic_name(name), outcome) for name, outcome in outcomes)
        rows = [(name, str(count), outcome) for (name, outcome), count in counts.items()]
        return table(("module", "count", "result"), rows)


class _Declaration(NamedTuple):
    """A change that a policy has asked for, at `suffix` within each module of `target`."""

    kind: Literal["submodule", "method", "attribute"]
    target: Target
    suffix: str
    value: Any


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
        """Replace one child of each target, or several."""
        if not isinstance(description, Sequence):
            description = [description]
        for child in description:
            self._declarations.append(_Declaration("submodule", target_key, child.suffix, child))

    def append_or_create_method_replacement(
        self, description: Mapping[str, Callable[..., object]], target_key: Target
    ) -> None:
        """Replace methods. `description` maps a path to a function that takes its module first."""
        for suffix, function in description.items():
            self._declarations.append(_Declaration("method", target_key, suffix, function))

    def append_or_create_attribute_replacement(
        self, description: Mapping[str, Any], target_key: Target
    ) -> None:
        """Replace attributes. `description` maps a path to its new value."""
        for suffix, value in description.items():
            self._declarations.append(_Declaration("attribute", target_key, suffix, value))

    def leave(self, name: str, reason: str) -> None:
        """Say in the report why something stays as it is."""
        self._report.left[name] = reason

    def apply(self, model: nn.Module) -> PolicyReport:
        """Change `model` in place. If this raises, the model is unchanged."""
        self.model = model
        self._report = PolicyReport()
        self._declarations: list[_Declaration] = []
        self.module_policy()

        state_before = _state_identities(model)
        changes = []
        try:
            for change in self._make_changes():
                changes.append(change)
                self._report.changed[change.path] = change.label
            if _state_identities(model) != state_before:
                raise ValueError(
                    f"{type(self).__name__} changes parameters or state-dict keys; a replacement "
                    "must hold the original's very parameters, under the same names"
                )
        except BaseException:
            revert(model, changes, keep_state=False)
            raise
        vars(model).setdefault(_LOG, []).extend(changes)
        return self._report

    def _make_changes(self) -> Iterator[Change]:
        """Make the declared changes in order, and yield each as soon as it is made."""
        policy = type(self).__name__
        original_names = {module: name for name, module in self.model.named_modules()}
        for kind, target, suffix, value in self._declarations:
            owners = _names_of(target, original_names)
            if not owners:
                raise ValueError(f"{policy} targets {target}, which this model lacks")
            for owner in owners:
                path = f"{owner}.{suffix}".strip(".")
                if kind == "method":
                    yield replace_method(self.model, path, value)
                elif kind == "attribute":
                    yield replace_attribute(self.model, path, value)
                elif find(self.model, path) is not None:
                    replacement = _build_replacement(self.model.get_submodule(path), value)
                    yield replace_submodule(self.model, path, replacement)
                elif value.ignore_if_not_exist:
                    self.leave(path, "it does not exist")
                else:
                    raise ValueError(f"{policy} replaces {path}, which does not exist")


def undo(model: nn.Module) -> PolicyReport:
    """Revert every policy that was applied to `model`, the last first."""
    changes = vars(model).pop(_LOG, [])
    revert(model, changes, keep_state=True)
    return PolicyReport({change.path: "restored" for change in changes})


def is_changed(model: nn.Module) -> bool:
    """Return whether a policy has changed `model`, and has not been undone."""
    return bool(vars(model).get(_LOG))


def _names_of(target: Target, names: Mapping[nn.Module, str]) -> list[str]:
    """Return the names of the modules that `target` stands for."""
    if not isinstance(target, nn.Module):
        return [name for module, name in names.items() if _is_instance(module, target)]
    if target in names:
        return [names[target]]
    return []


def _is_instance(module: nn.Module, class_or_name: type[nn.Module] | str) -> bool:
    return any(class_or_name in (cls, cls.__name__) for cls in type(module).__mro__)


def _build_replacement(child: nn.Module, description: SubModuleReplacementDescription) -> nn.Module:
    cls = description.target_module
    build = getattr(cls, "from_native_module", cls)
    replacement: nn.Module = build(child, **(description.kwargs or {}))
    return replacement


def _state_identities(model: nn.Module) -> dict[str, int]:
    return {key: id(value) for key, value in model.state_dict(keep_vars=True).items()}
