"""Tensor parallelism: splitting the projections of a block over processes, with DTensor.

As in Megatron-LM, the first projections of the attention and the MLP are split by their outputs
(column-wise), and the last by their inputs (row-wise). Each layer takes and returns plain tensors,
so the model's own code between the layers never sees a DTensor.
"""

from functools import partial
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from qat.structure.accessors import blocks
from qat.structure.families import Family, family_of, find, role_paths
from qat.structure.stacks import stack_of

_LARGEST_SUGGESTED_SIZE = 128


class Split(NamedTuple):
    """How one layer is split."""

    by_inputs: bool
    """Whether the layer is split by its input features, or else by its output features."""
    stays_sharded: bool
    """Whether the activations between a column-wise and a row-wise layer stay sharded. They must be
    gathered if the code in between needs all heads, or both halves of a joint projection."""


Layout = dict[str, Split]
"""The split of each projection, by its path within the block."""

# The keys are the styles that transformers names in a config's `base_model_tp_plan`.
_SPLITS = {
    "colwise": Split(by_inputs=False, stays_sharded=True),
    "colwise_gather_output": Split(by_inputs=False, stays_sharded=False),
    "rowwise": Split(by_inputs=True, stays_sharded=True),
    "rowwise_split_input": Split(by_inputs=True, stays_sharded=False),
}


def check_split(model: nn.Module, size: int) -> None:
    """Refuse a split that would cut a head, a block of a format or a group of N:M sparsity."""
    layouts = {block: layout_of_block(model, block) for block in stack_of(model)}
    obstacle = _first_obstacle(layouts, size)
    if obstacle is None:
        return
    candidates = range(2, _LARGEST_SUGGESTED_SIZE + 1)
    working_sizes = [str(parts) for parts in candidates if _first_obstacle(layouts, parts) is None]
    advice = ", ".join(working_sizes) or "none; use fsdp"
    raise ValueError(f"{size} processes would cut {obstacle}. Sizes that work: {advice}")


def layout_of_block(model: nn.Module, block: nn.Module) -> Layout:
    """Return the block's layout, which follows the config's `base_model_tp_plan`.

    Without such a plan, as in GPT-2, every projection is still split, but its output is gathered.
    """
    family = family_of(block)
    if family is None or family.down is None:
        raise ValueError(
            f"tensor parallelism needs a dense block of a known family, which "
            f"{type(block).__name__} is not; use fsdp, or see qat.register_family"
        )
    config = getattr(model, "config", None)
    plan = getattr(config, "base_model_tp_plan", None) or {}
    # The plan's keys look like "layers.*.mlp.up_proj".
    styles = {pattern.partition("*.")[2]: style for pattern, style in plan.items()}
    # On sharded heads, a norm over each head would need its gradient summed over the processes.
    gathers_attention = hasattr(find(block, family.attention), "q_norm")

    layout = {}
    for path in role_paths(family).values():
        gathered = Split(by_inputs=path in (family.out, family.down), stays_sharded=False)
        split = _SPLITS.get(styles.get(path, ""), gathered)
        parent = path.rpartition(".")[0]
        if gathers_attention and parent == family.attention:
            split = split._replace(stays_sharded=False)
        layout[path] = split
    return layout


def split_block(block: nn.Module, layout: Layout, mesh: DeviceMesh) -> None:
    """Keep only this process's slice of each projection, and add the hooks that communicate."""
    for path, split in layout.items():
        layer = block.get_submodule(path)
        _distribute_parameters(layer, split, _weight_axis(block, split), mesh)
        _add_hooks(layer, split, mesh)


def _distribute_parameters(layer: nn.Module, split: Split, axis: int, mesh: DeviceMesh) -> None:
    """Shard the weight along `axis`, and a column-wise layer's bias. Replicate all the rest."""
    for owner in layer.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            placement: Placement = Replicate()
            if owner is layer and name == "weight":
                placement = Shard(axis)
            elif owner is layer and not split.by_inputs:
                placement = Shard(0)
            # Every process has the same values, so nothing is sent. The clone frees the whole.
            shard = distribute_tensor(parameter.data, mesh, [placement], src_data_rank=None)
            setattr(owner, name, nn.Parameter(shard.clone(), parameter.requires_grad))


def _add_hooks(layer: nn.Module, split: Split, mesh: DeviceMesh) -> None:
    """Turn the layer's input into a DTensor, and its output back into a plain tensor."""
    between_layers: Placement = Replicate()
    if split.stays_sharded:
        between_layers = Shard(-1)
    if split.by_inputs:
        layer.register_forward_pre_hook(partial(_wrap_input, mesh, between_layers, Shard(-1)))
        layer.register_forward_hook(partial(_unwrap_output, Replicate()))
    else:
        layer.register_forward_pre_hook(partial(_wrap_input, mesh, Replicate(), Replicate()))
        layer.register_forward_hook(partial(_unwrap_output, between_layers))


def _wrap_input(
    mesh: DeviceMesh,
    arriving: Placement,
    needed: Placement,
    layer: nn.Module,
    args: tuple[Tensor, ...],
) -> DTensor:
    return DTensor.from_local(args[0], mesh, [arriving]).redistribute(mesh, [needed])


def _unwrap_output(placement: Placement, layer: nn.Module, args: object, output: DTensor) -> Tensor:
    return output.redistribute(placements=[placement]).to_local()


def _weight_axis(block: nn.Module, split: Split) -> int:
    """Return the axis to shard. A weight is [out, in], or [in, out] in a transposed family."""
    is_transposed = cast(Family, family_of(block)).transposed
    return int(split.by_inputs != is_transposed)


def _first_obstacle(layouts: dict[nn.Module, Layout], parts: int) -> str | None:
    """Describe the first thing that a split into `parts` would cut, or return None."""
    for block, layout in layouts.items():
        sizes = blocks(block)[0].hidden_heads()
        if sizes.heads % parts or sizes.kv_heads % parts:
            return f"a head ({sizes.heads} heads, {sizes.kv_heads} for keys and values)"
        for path, split in layout.items():
            layer = block.get_submodule(path)
            width = cast(Tensor, layer.weight).shape[_weight_axis(block, split)]
            for group_size in _group_sizes(layer, split):
                if width % (parts * group_size):
                    return f"a block of {group_size} in {path}, whose width is {width}"
    return None


def _group_sizes(layer: nn.Module, split: Split) -> list[int]:
    """Return the sizes of the groups of features, along the split axis, that must stay together."""
    sizes = [1]
    spec = getattr(layer, "spec", None)
    if spec is None:
        return sizes
    if spec.weight is not None:
        block_rows, block_columns = spec.weight.format.block
        sizes.append(block_columns if split.by_inputs else block_rows)
    activations = [spec.grad, spec.dx_grad, spec.output]
    if split.by_inputs:
        activations = [spec.input]
    for qtype in activations:
        if qtype is not None:
            sizes.append(qtype.format.block[1])
    if split.by_inputs and isinstance(spec.sparsity, str):  # This is a pattern such as "2:4".
        sizes.append(int(spec.sparsity.partition(":")[2]))
    if split.by_inputs and spec.rotation:
        sizes.append(spec.rotation)
    return sizes
