"""`fuse` and `unfuse`, and the registry of users' own policies."""

import logging

from torch import nn

from qat.fusion.family_policy import FamilyPolicy
from qat.fusion.replacer import PolicyReport, Replacer, is_changed, undo
from qat.structure.accessors import blocks

logger = logging.getLogger(__name__)

_POLICIES: dict[str, type[Replacer]] = {}


def fuse(model: nn.Module, *, norms: str | None = None, attention: str = "sdpa") -> PolicyReport:
    """Swap in fused norms, attention and MLPs. Parameters, their names and outputs stay the same.

    Args:
        model: It is changed in place, and after `prepare`. An unknown family gets only the norms.
        norms: "torch", "apex" or "group_norm"; by default apex where it works, else torch.
        attention: "sdpa", or one of transformers' FlashAttention names.

    Returns:
        What was `changed`, and why the rest was `left`.

    Raises:
        ValueError: The model is fused already, or a backend is unknown or cannot run.
    """
    if is_changed(model):
        raise ValueError("this model is fused already; call qat.unfuse first")
    config = getattr(model, "config", None)
    kind = getattr(config, "model_type", type(model).__name__)
    if kind in _POLICIES:
        return _POLICIES[kind]().apply(model)
    report = FamilyPolicy(norms, attention).apply(model)
    if not blocks(model):
        logger.warning(
            "No policy knows %s, so only norms are fused; see qat.register_family.", kind
        )
        report.left[kind] = "its family is unknown"
    return report


def unfuse(model: nn.Module) -> PolicyReport:
    """Undo `fuse` and any other `Replacer`. The model keeps its current weights and formats.

    Args:
        model: It is changed in place, if it was fused.

    Returns:
        What was changed back.
    """
    return undo(model)


def register_policy(model_type: str, policy: type[Replacer]) -> None:
    """Have `fuse` use a policy of your own for one kind of model.

    Args:
        model_type: A `config.model_type`, or the name of a model's class.
        policy: A subclass of `Replacer`.

    Raises:
        ValueError: `policy` is something else.
    """
    if not (isinstance(policy, type) and issubclass(policy, Replacer)):
        raise ValueError(f"a policy is a subclass of qat.Replacer, not {policy!r}")
    _POLICIES[model_type] = policy
