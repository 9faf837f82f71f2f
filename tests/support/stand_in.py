"""A second device for machines that have none.

Its tensors hold real values in the host's memory, and the CPU's kernels compute them. Like CUDA, it
refuses operations that mix devices. It notes each time that the host would have to wait for it.

Torch takes it for the process's accelerator from `install` on, so it needs a process of its own.
"""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from qat.qtypes import backends, reference
from qat.qtypes.kernels import cpu

NAME = "standin"
aten = torch.ops.aten
reads = []
"""For each wait: the operation, and the innermost file outside torch that asked for it."""
has_float64 = True
uploaded = 0
"""The bytes that have been sent to the device. A copy that converts sends the wider dtype."""

_METADATA = (
    aten.view,
    aten._reshape_alias,
    aten.as_strided,
    aten.unfold,
    aten.view_as_real,
    aten.view_as_complex,
    aten.is_set_to,
)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_WAITING = (
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(
        aten._unique2,
        aten.unique_dim,
        aten.unique_consecutive,
        aten.repeat_interleave,
        aten._linalg_check_errors,
    ),
)
_TENSOR, _DATA = torch._C.TensorType.get(), Tensor.data
_libraries = []


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    everything, some = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries.extend((everything, some))
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(_autocast, "AutocastPrivateUse1")
    some.impl("empty.memory_format", _empty, "PrivateUse1")
    some.impl("empty_strided", _empty_strided, "PrivateUse1")
    some.impl("_copy_from", _copy, "PrivateUse1")
    # These would otherwise take a general way that no real backend does.
    for op in (
        aten.convolution,
        aten.convolution_backward,
        aten._grouped_mm,
        aten._scaled_mm_v2,
        aten.native_layer_norm,
    ):
        some.impl(op.default, lambda *a, op=op.default, **k: _run(op, *a, **k), "PrivateUse1")
    Tensor.data = property(_DATA.__get__, _set_data)
    copying = Tensor.__deepcopy__  # it would ask for an allocator
    Tensor.__deepcopy__ = lambda x, memo: x.clone() if _is_ours(x) else copying(x, memo)
    torch._has_compatible_shallow_copy_type = lambda *_: True
    # Checkpoints are otherwise copied on a stream, to pinned memory.
    filesystem._OverlappingCpuLoader = lambda find, **_: filesystem._SerialCpuLoader(find)
    return torch.device(NAME, 0)


def use_kernels(wanted):
    """With kernels of its own, as CUDA has Triton's; or with the reference, as other devices do."""
    kernels = ModuleType("kernels")
    names = "quantize tensor_range matrix_ranges keep_mask unpack best_factors round_panel"
    vars(kernels).update({n: partial(_on_host, getattr(cpu, n), ()) for n in names.split()})
    backends.reference = kernels if wanted else reference
    backends.backend_for.cache_clear()


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        _note("synchronize")

    def device(self, index):
        return torch.cpu.stream(None)


def _is_ours(x):
    return not (x.is_cpu or x.is_meta)


def _host(x):
    """The same memory, as a tensor of the CPU."""
    if not _is_ours(x):
        return x
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    memory.owner = storage
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(
        memory, x.storage_offset(), x.shape, x.stride()
    )


def _adopt(host, tensor=None):
    if host.dtype == torch.float64 and not has_float64:
        raise TypeError("this device has no float64")
    storage = host.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(NAME, 0), storage.nbytes()
    )
    memory.owner = storage
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = memory, host.storage_offset(), host.shape, host.stride()
    with torch.no_grad():
        return aten.set_.source_Storage_storage_offset._op_dk(torch.DispatchKey.CPU, tensor, *place)


def _empty(size, dtype=None, memory_format=None, **_):
    return _adopt(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return _adopt(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy(source, target, non_blocking=False):
    if not _is_ours(target):
        _note("copy to the host")
    elif not _is_ours(source):
        global uploaded
        uploaded += max(source.nbytes, target.nbytes)
    _host(target).copy_(_host(source))
    return target


def _run(op, *args, **kwargs):
    kind = op.overloadpacket
    if kind in _METADATA or kind is aten.set_:
        return op._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
    if kind is aten.resize_:
        fresh = torch.empty(args[1], dtype=args[0].dtype, device="cpu", **kwargs)
        return args[0] if fresh.shape == args[0].shape else _adopt(fresh, args[0])
    if kind is aten.histc and not args[0].is_floating_point():  # CUDA counts integers too
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    indices = [i for i in args[1] if i is not None] if kind in _INDEXING else []
    if kind in _WAITING or any(i.dtype == torch.bool and _is_ours(i) for i in indices):
        _note(kind.__name__)
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    # Python sees a number where the operator has a tensor, and only another overload takes that.
    pairs = zip(op._schema.arguments, args, strict=False)
    numbers = any(isinstance(x, int | float) and a.type == _TENSOR for a, x in pairs)
    return _on_host(kind if numbers else op, indices, *args, **kwargs)


def _on_host(function, indices, /, *args, **kwargs):
    pairs = {}

    def there(x):
        # CUDA too takes numbers and indices from the host.
        if not _is_ours(x) and x.ndim and not any(x is index for index in indices):
            raise RuntimeError(f"{function}: expected tensors on one device, not {NAME} and cpu")
        host = _host(x) if x.numel() else torch.empty(x.shape, dtype=x.dtype, device="cpu")
        pairs[id(host)] = x, host
        return host

    result = function(*_mapped(there, args), **{k: _mapped(there, v) for k, v in kwargs.items()})
    for x, host in pairs.values():
        if host.shape != x.shape:  # an output that the kernel has sized
            _adopt(host, x)
    return _mapped(lambda x: pairs[id(x)][0] if id(x) in pairs else _adopt(x), result)


def _mapped(function, value):
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, part) for part in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_mapped(function, part) for part in value)
    return function(value) if isinstance(value, Tensor) else value


def _set_data(tensor, new):
    """Torch lets `.data` move between the CPU and CUDA, but not to an outside backend."""
    if tensor.device == new.device:
        return _DATA.__set__(tensor, new)
    twin, grad = new.detach().requires_grad_(tensor.requires_grad), tensor.grad
    torch._C._swap_tensor_impl(tensor, twin)
    tensor.grad = None if grad is None else grad.to(new)


def _autocast(op, *args, **kwargs):
    """The products narrow their operands, as they do on CUDA."""
    if (
        op.overloadpacket
        in (
            aten.linear,
            aten.matmul,
            aten.mm,
            aten.addmm,
            aten.bmm,
            aten.conv2d,
            aten.scaled_dot_product_attention,
        )
        and "out" not in kwargs
    ):
        dtype = torch.get_autocast_dtype(NAME)
        narrow = lambda x: x.to(dtype) if x.is_floating_point() else x  # noqa: E731
    else:
        narrow = lambda x: x  # noqa: E731
    with torch._C._ExcludeDispatchKeyGuard(
        torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)
    ):
        args, kwargs = tree_map_only(Tensor, narrow, (args, kwargs))
        return op(*args, **kwargs)


def _note(what):
    frame, ours = sys._getframe(), (str(Path(torch.__file__).parent), __file__)
    while frame and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    reads.append((what, f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "backward"))
