"""Refuses the trainers and settings under which the trained model would not be the shipped one."""

from typing import TYPE_CHECKING, Any

from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import nn

from qat.conversion.fused_head import quantized_head
from qat.qtypes.sharding import is_sharded
from qat.structure.stacks import outermost_pretrained

if TYPE_CHECKING:
    from transformers import TrainingArguments


def check_trainer(model: Any, args: "TrainingArguments", has_stages: bool) -> None:
    """Refuse what does not depend on the plan."""
    _check_parallelism(model)
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "this model's weights are quantized already, as for QLoRA; open its float base, and "
            "put any trained adapter on that with PeftModel.from_pretrained"
        )
    if getattr(args, "use_vllm", False):
        raise ValueError(
            "TRL would send vLLM the weights before they are rounded, so the rewards would be "
            "another model's; set use_vllm=False"
        )
    for option in ("use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(args, option, False):
            raise ValueError(f"{option} casts the master weights to 16 bits; leave it out")
    if has_stages and getattr(args, "sync_ref_model", False):
        raise ValueError(
            "sync_ref_model would mix the weights that the stages have changed with float ones; "
            "leave it out, or pass stages=()"
        )


def check_head(trial: nn.Module, args: "TrainingArguments") -> None:
    """Refuse settings that bypass the head of `trial`, a prepared copy, if that is quantized."""
    if quantized_head(trial) is not None and getattr(args, "cast_lm_head_to_fp32", False):
        raise ValueError("cast_lm_head_to_fp32 bypasses a quantized head; exclude the head")


def _check_parallelism(model: nn.Module) -> None:
    state = AcceleratorState()
    is_fsdp = state.distributed_type == DistributedType.FSDP
    if state.distributed_type == DistributedType.DEEPSPEED or (is_fsdp and not state.is_fsdp2):
        raise ValueError("DeepSpeed and FSDP1 hide the weights from the stages; use FSDP2 or DDP")
    if any(is_sharded(parameter) for parameter in model.parameters()):
        raise ValueError("this model is sharded already; open it whole, and train it with FSDP2")
    if is_fsdp and outermost_pretrained(model) is None:
        raise ValueError("under FSDP2, the model must be one of transformers'; use DDP")
