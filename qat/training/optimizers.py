"""AdamW from torch, from apex or with 8-bit state, behind one way to set rates and save state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from qat.layers import apex

_BETAS = (0.9, 0.95)
_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    """Torch's fused one."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.inner = self._build([group | {"peak": group["lr"]} for group in groups])

    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=_BETAS, fused=True)

    def set_rates(self, factor: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = group["peak"] * factor

    def step(self, scaler: torch.amp.GradScaler) -> None:
        scaler.step(self.inner)
        scaler.update()
        self.inner.zero_grad()

    def state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """The very tensors, to save or to fill."""
        state = self.inner.state[parameter]
        state.setdefault("step", torch.zeros((), device=parameter.device))
        state.update({name: torch.zeros_like(parameter) for name in _MOMENTS if name not in state})
        return {name: state[name] for name in _MOMENTS}

    @property
    def updates(self) -> int:
        """With fp16, steps that overflowed did not update."""
        return int(self.inner.state[self.inner.param_groups[0]["params"][0]].get("step", 0))

    def set_updates(self, count: int) -> None:
        for state in self.inner.state.values():
            state["step"].fill_(count)


class ApexAdamW(AdamW):
    def _build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return cast(torch.optim.Optimizer, apex.part("optimizers.FusedAdam")(groups, betas=_BETAS))

    @property
    def updates(self) -> int:
        return int(self.inner.param_groups[0].get("step", 0))

    def set_updates(self, count: int) -> None:
        for group in self.inner.param_groups:
            group["step"] = count


class AdamW8bit(AdamW):
    """torchao's. The weights stay in fp32, so no small update is lost."""

    @staticmethod
    def library() -> type[torch.optim.Optimizer]:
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
            group["lr"].fill_(group["peak"] * factor)

    def step(self, scaler: torch.amp.GradScaler) -> None:
        with self._stance():
            super().step(scaler)

    def state_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        if not self.inner.state[parameter]:  # only a step makes it; this one changes nothing
            self.set_rates(0.0)
            parameter.grad = torch.zeros_like(parameter)
            with self._stance():
                self.inner.step()
            parameter.grad = None
        found: dict[str, Tensor] = {}
        for name, moment in super().state_of(parameter).items():
            coded = {
                f"{name}.{k}": getattr(moment, k) for k in ("codes", "scale") if hasattr(moment, k)
            }
            found |= coded or {name: moment}
        return found

    def _stance(self) -> AbstractContextManager[object]:
        """It compiles its step, which on a CPU would need a C++ compiler and minutes."""
        on_cpu = self.inner.param_groups[0]["params"][0].is_cpu
        return torch.compiler.set_stance("force_eager") if on_cpu else nullcontext()
