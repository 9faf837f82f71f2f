"""Splitting a block's projections over processes with DTensor, as the family table describes."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from qat.structure.accessors import Block
from qat.structure.families import family_of, role_paths
from qat.structure.stacks import stack_of

_ROW_ROLES = ("attention_out", "mlp_down")


def check_split(model: nn.Module, size: int) -> None:
    """Refuse a split that would cut a head, a block of a format or a run of N:M sparsity."""
    for module in stack_of(model):
        family = family_of(module)
        if family is None or family.down is None:
            raise ValueError(
                f"tensor parallelism needs a dense block of a known family, which "
                f"{type(module).__name__} is not; use fsdp, or see qat.register_family"
            )
    blocks = [Block("", module, family_of(module)) for module in stack_of(model)]  # type: ignore[arg-type]

    def obstacle(parts: int) -> str | None:
        return next((found for b in blocks if (found := _obstacle(b, parts))), None)

    if found := obstacle(size):
        sizes = [str(n) for n in range(2, 129) if obstacle(n) is None] or ["none; use fsdp"]
        raise ValueError(f"{size} processes would cut {found}. Sizes that work: {', '.join(sizes)}")


def split_block(module: nn.Module, mesh: DeviceMesh) -> None:
    family = family_of(module)
    assert family is not None
    # Some attention code counts on seeing all heads, and a joint gate and up has two halves.
    # Their products are still split, but gathered for what lies between them.
    attention = module.get_submodule(family.attention)
    local = {
        "attention": family.rotary and not hasattr(attention, "q_norm"),
        "mlp": not (family.gated and len(family.mlp_in) == 1),
    }
    for role, path in role_paths(family).items():
        layer: Any = module.get_submodule(path)
        by_rows = role in _ROW_ROLES
        for owner in layer.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                placement: Placement = Replicate()
                if owner is layer and name == "weight":
                    placement = Shard(int(by_rows != family.transposed))
                elif owner is layer and not by_rows:
                    placement = Shard(0)
                part = distribute_tensor(parameter.data, mesh, [placement], src_data_rank=None)
                setattr(owner, name, nn.Parameter(part.clone(), parameter.requires_grad))
        between = Shard(-1) if local[role.partition("_")[0]] else Replicate()
        given, taken = (between, Shard(-1)) if by_rows else (Replicate(), Replicate())
        layer.register_forward_pre_hook(partial(_enter, mesh, given, taken))
        layer.register_forward_hook(partial(_leave, Replicate() if by_rows else between))


def _enter(mesh: DeviceMesh, given: Placement, taken: Placement, _: Any, args: Any) -> Any:
    return DTensor.from_local(args[0], mesh, [given]).redistribute(mesh, [taken])


def _leave(placement: Placement, _: Any, args: Any, output: DTensor) -> Tensor:
    return output.redistribute(placements=[placement]).to_local()


def _obstacle(block: Block, parts: int) -> str | None:
    sizes = block.hidden_heads()
    if sizes.heads % parts or sizes.kv_heads % parts:
        return f"a head ({sizes.heads} heads, {sizes.kv_heads} for keys and values)"
    for role, path in role_paths(block.family).items():
        layer: Any = block.module.get_submodule(path)
        by_rows = role in _ROW_ROLES
        width, runs = layer.weight.shape[int(by_rows != block.family.transposed)], [1]
        if (spec := getattr(layer, "spec", None)) is not None:
            runs += [spec.weight.format.block[by_rows]] if spec.weight else []
            activations = [spec.input] if by_rows else [spec.grad, spec.dx_grad, spec.output]
            runs += [qtype.format.block[1] for qtype in activations if qtype is not None]
            if by_rows and isinstance(spec.sparsity, str):
                runs.append(int(spec.sparsity.partition(":")[2]))
            runs += [spec.rotation] if by_rows and spec.rotation else []
        for run in runs:
            if width % (parts * run):
                return f"a block of {run} in {path}, whose width is {width}"
    return None
