"""Splitting a block's projections over processes with DTensor."""

from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from qat.structure.accessors import blocks
from qat.structure.families import Family, family_of, find, role_paths
from qat.structure.stacks import stack_of

# By transformers' names: whether a layer is split by its inputs, and whether what lies between it
# and its partner stays split. Some code must see all heads, or both halves of a joint layer.
_STYLES = {
    "colwise": (False, True),
    "colwise_gather_output": (False, False),
    "rowwise": (True, True),
    "rowwise_split_input": (True, False),
}

Layout = dict[str, tuple[bool, bool]]


def check_split(model: nn.Module, size: int) -> None:
    """Refuse a split that would cut a head, a block of a format or a run of N:M sparsity."""
    layouts = {module: layout_of_block(model, module) for module in stack_of(model)}

    def obstacle(parts: int) -> str | None:
        return next(filter(None, (_obstacle(*item, parts) for item in layouts.items())), None)

    if found := obstacle(size):
        sizes = [str(n) for n in range(2, 129) if obstacle(n) is None] or ["none; use fsdp"]
        raise ValueError(f"{size} processes would cut {found}. Sizes that work: {', '.join(sizes)}")


def layout_of_block(model: nn.Module, block: nn.Module) -> Layout:
    """From the config's `base_model_tp_plan`. Where it has none, as in GPT-2, every product is
    still split, but gathered for what follows."""
    family = family_of(block)
    if family is None or family.down is None:
        raise ValueError(
            f"tensor parallelism needs a dense block of a known family, which "
            f"{type(block).__name__} is not; use fsdp, or see qat.register_family"
        )
    plan = getattr(getattr(model, "config", None), "base_model_tp_plan", None) or {}
    styles = {pattern.partition("*.")[2]: style for pattern, style in plan.items()}
    paths = role_paths(family).values()
    # A norm over one head would need its gradient summed over the processes.
    gathered = family.attention if hasattr(find(block, family.attention), "q_norm") else None
    layout = {}
    for path in paths:
        by_inputs, local = _STYLES.get(
            styles.get(path, ""), (path in (family.out, family.down), False)
        )
        layout[path] = by_inputs, local and path.rpartition(".")[0] != gathered
    return layout


def split_block(block: nn.Module, layout: Layout, mesh: DeviceMesh) -> None:
    for path, (by_inputs, local) in layout.items():
        layer = block.get_submodule(path)
        for owner in layer.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                placement: Placement = Replicate()
                if owner is layer and name == "weight":
                    placement = Shard(_axis(block, by_inputs))
                elif owner is layer and not by_inputs:
                    placement = Shard(0)
                part = distribute_tensor(parameter.data, mesh, [placement], src_data_rank=None)
                setattr(owner, name, nn.Parameter(part.clone(), parameter.requires_grad))
        between = Shard(-1) if local else Replicate()
        given, taken = (between, Shard(-1)) if by_inputs else (Replicate(), Replicate())
        layer.register_forward_pre_hook(partial(_enter, mesh, given, taken))
        layer.register_forward_hook(partial(_leave, Replicate() if by_inputs else between))


def _enter(
    mesh: DeviceMesh, given: Placement, taken: Placement, _: nn.Module, args: tuple[Tensor, ...]
) -> DTensor:
    return DTensor.from_local(args[0], mesh, [given]).redistribute(mesh, [taken])


def _leave(placement: Placement, _: nn.Module, args: object, output: DTensor) -> Tensor:
    return output.redistribute(placements=[placement]).to_local()


def _axis(block: nn.Module, by_inputs: bool) -> int:
    return int(by_inputs != cast(Family, family_of(block)).transposed)


def _obstacle(block: nn.Module, layout: Layout, parts: int) -> str | None:
    sizes = blocks(block)[0].hidden_heads()
    if sizes.heads % parts or sizes.kv_heads % parts:
        return f"a head ({sizes.heads} heads, {sizes.kv_heads} for keys and values)"
    for path, (by_inputs, _) in layout.items():
        layer = block.get_submodule(path)
        width, runs = cast(Tensor, layer.weight).shape[_axis(block, by_inputs)], [1]
        if (spec := getattr(layer, "spec", None)) is not None:
            runs += [spec.weight.format.block[by_inputs]] if spec.weight else []
            activations = [spec.input] if by_inputs else [spec.grad, spec.dx_grad, spec.output]
            runs += [qtype.format.block[1] for qtype in activations if qtype is not None]
            if by_inputs and isinstance(spec.sparsity, str):
                runs.append(int(spec.sparsity.partition(":")[2]))
            runs += [spec.rotation] if by_inputs and spec.rotation else []
        for run in runs:
            if width % (parts * run):
                return f"a block of {run} in {path}, whose width is {width}"
    return None
