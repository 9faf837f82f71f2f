"""The learning-rate schedule, and AdamW from torch, apex or torchao behind one interface."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from qat.layers import apex

_BETAS = (0.9, 0.95)
_MOMENTS = ("exp_avg", "exp_avg_sq")


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """Return the share of its peak that each learning rate has at `step`, counted from 0.

    It rises linearly over the share `warmup` of all `steps`, and then falls linearly towards zero.
    """
    warmup_steps = int(warmup * steps)
    rising = (step + 1) / (warmup_steps + 1)
    falling = (steps - step) / max(steps - warmup_steps, 1)
    return min(rising, falling)


class AdamW:
    """Torch's fused AdamW. The "lr" of each parameter group is its peak rate.

    Attributes:
        rate_factors: For some parameters, powers of two that multiply the rates of their values.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.inner = self._build([group | {"peak": group["lr"]} for group in groups])
        self.rate_factors: dict[Tensor, Tensor] = {}

    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=_BETAS, fused=True)

    def set_rates(self, factor: float) -> None:
        """Set each group's learning rate to `factor` times its peak."""
        for group in self.inner.param_groups:
            group["lr"] = group["peak"] * factor

    def step(self, scaler: torch.amp.GradScaler) -> None:
        """Update the parameters unless their fp16 gradients overflowed, and clear the gradients."""
        # A fused step has one rate for a tensor. Adam's update does not depend on the values, so
        # stepping on the divided values multiplies the update, and needs no copy of them.
        for parameter, factors in self.rate_factors.items():
            parameter.detach().div_(factors)
        scaler.step(self.inner)
        for parameter, factors in self.rate_factors.items():
            parameter.detach().mul_(factors)
        scaler.update()
        self.inner.zero_grad()

    def state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Return a parameter's moments, which start as zeros.

        These are the optimizer's own tensors, so a checkpoint can be loaded into them.
        """
        state = self.inner.state[parameter]
        state.setdefault("step", torch.zeros((), device=parameter.device))
        for name in _MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(parameter)
        return {name: state[name] for name in _MOMENTS}

    @property
    def updates(self) -> int:
        """The number of updates so far. It leaves out the steps that overflowed in fp16."""
        return int(self.inner.state[self._first_parameter()].get("step", 0))

    def set_updates(self, count: int) -> None:
        """Restore `updates`, on which Adam's bias correction depends."""
        for state in self.inner.state.values():
            state["step"].fill_(count)

    def _first_parameter(self) -> Tensor:
        return cast(Tensor, self.inner.param_groups[0]["params"][0])


class ApexAdamW(AdamW):
    """Apex's FusedAdam, which counts its updates for each group instead of each parameter."""

    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        fused_adam = apex.part("optimizers.FusedAdam")
        return cast(torch.optim.Optimizer, fused_adam(groups, betas=_BETAS))

    @property
    def updates(self) -> int:
        return int(self.inner.param_groups[0].get("step", 0))

    def set_updates(self, count: int) -> None:
        for group in self.inner.param_groups:
            group["step"] = count


class AdamW8bit(AdamW):
    """torchao's AdamW with 8-bit moments. The weights stay in fp32, so no small update is lost."""

    @staticmethod
    def library() -> type[torch.optim.Optimizer]:
        """Return torchao's class, or raise a `ValueError` that says how to install it."""
        try:
            from torchao.optim import AdamW8bit
        except ImportError:
            raise ValueError(
                "8-bit optimizer state needs a library; run: pip install torchao"
            ) from None
        return cast(type[torch.optim.Optimizer], AdamW8bit)

    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self.library()(groups, betas=_BETAS)  # type: ignore[call-arg]

    def set_rates(self, factor: float) -> None:
        for group in self.inner.param_groups:
            group["lr"].fill_(group["peak"] * factor)  # torchao keeps each rate as a tensor.

    def step(self, scaler: torch.amp.GradScaler) -> None:
        with self._eager_on_cpu():
            super().step(scaler)

    def state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Return the codes and scales of each moment, or the moment itself if it is not coded."""
        if not self.inner.state[parameter]:
            self._create_state(parameter)
        tensors: dict[str, Tensor] = {}
        for name, moment in super().state_of(parameter).items():
            if hasattr(moment, "codes"):
                tensors[f"{name}.codes"] = moment.codes
                tensors[f"{name}.scale"] = cast(Any, moment).scale
            else:  # torchao leaves the moments of small parameters in fp32.
                tensors[name] = moment
        return tensors

    def _create_state(self, parameter: nn.Parameter) -> None:
        """Take a step that changes nothing, since torchao creates its state only in a step."""
        self.set_rates(0.0)
        parameter.grad = torch.zeros_like(parameter)
        with self._eager_on_cpu():
            self.inner.step()
        parameter.grad = None

    def _eager_on_cpu(self) -> AbstractContextManager[object]:
        """Keep torchao from compiling its step on a CPU, which takes a C++ compiler and minutes."""
        if self._first_parameter().is_cpu:
            return torch.compiler.set_stance("force_eager")
        return nullcontext()
