"""A vendor's plugin for torch, with a device called `standin`.

With this folder on PYTHONPATH, `import torch` loads it through its `torch.backends` entry point. To torch it
is another device: it has a dispatch key, storages and an autograd thread of its own, and its kernels refuse
the CPU's tensors. Its memory is the host's, and each of its kernels calls the CPU's.

STANDIN_FAULTS plants faults, as in "gelu_backward=wrong,erf=missing". An op's name covers its overloads,
unless it names one, as `sin.out` does. Its in-place form has a name of its own, such as `mul_`.

    wrong        its results are 1% too large
    wrong_nhwc   the same, but only for a channels-last operand
    missing      it has no kernel
    rejects      it raises on an operand of seven elements
    crashes      it kills the process on such an operand
    spoils       it raises on such an operand, and so does every later kernel of the process
    dense        for `empty_strided`: the device holds contiguous tensors only

torch cannot unload a device, so no test imports this into its own process.
"""

import functools
import os
import signal

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

NAME = "standin"
FATAL_SIZE = 7
FAULTS = dict(fault.split("=") for fault in os.environ.get("STANDIN_FAULTS", "").split(",") if fault)

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only change a tensor's sizes and strides, so the CPU's kernel serves for any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_")
_TAKE_HOST_INDICES = ("index", "_index_put_impl_")
_libraries = []  # a library's kernels last as long as it does
_is_spoiled = False


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    kernels = {}
    for spelled in torch._C._dispatch_get_all_op_names():
        if spelled.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(spelled, "CPU"):
            name, _, overload = spelled.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, name), overload or "default")
            if name in _VIEWS:
                kernels[op] = functools.partial(op.redispatch, _CPU)
            elif FAULTS.get(name) != "missing":
                kernels[op] = functools.partial(_compute, name, op)
    for op in (aten.convolution, aten.convolution_backward):
        kernels[op.default] = functools.partial(_compute, op.__name__, op.default)
    kernels[aten.empty_strided.default] = _empty_strided
    kernels[aten._copy_from.default] = _copy_from
    kernels[aten.resize_.default] = _resize

    library = torch.library.Library("aten", "IMPL")
    for op, kernel in kernels.items():
        library.impl(op, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # these would resolve their flag by a copy, without end
        library.impl(aten._copy_from.default, torch.library.fallthrough_kernel, key)
    _libraries.append(library)


def _on_device(host, tensor=None):
    """Return a tensor of the device that has a host tensor's memory: `tensor`, or else a new one."""
    memory = host.untyped_storage()
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    place = aten.set_.source_Storage_storage_offset
    place.redispatch(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _empty_strided(size, stride, dtype=None, **_):
    if FAULTS.get("empty_strided") == "dense":
        return _on_device(torch.empty(size, dtype=dtype, device="cpu"))
    return _on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy_from(source, target, non_blocking=False):
    _require_health()
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    return _on_device(_on_host(tensor).resize_(size, memory_format=memory_format), tensor)


def _compute(name, op, *args, **kwargs):
    operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name not in _TAKE_HOST_INDICES and any(tensor.is_cpu and tensor.dim() for tensor in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu")
    _require_health()
    fault = FAULTS.get(op.__name__) or FAULTS.get(name)
    if any(tensor.numel() == FATAL_SIZE for tensor in operands):
        _fail(name, fault)

    hosts = {id(tensor): _on_host(tensor) for tensor in operands}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    results = op(*args, **kwargs)
    if fault == "wrong" or (fault == "wrong_nhwc" and any(map(_is_channels_last, operands))):
        pytree.tree_map_only(torch.Tensor, lambda result: result.mul_(1.01), results)

    written = {}
    for tensor in operands:
        host = hosts[id(tensor)]
        written[id(host)] = tensor
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # an `out=` was resized
            _on_device(host, tensor)
    return pytree.tree_map_only(
        torch.Tensor, lambda host: written[id(host)] if id(host) in written else _on_device(host), results
    )


def _is_channels_last(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _fail(name, fault):
    global _is_spoiled
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "spoils":
        _is_spoiled = True
    if fault in ("rejects", "spoils"):
        raise RuntimeError(f"{name} takes no tensor of {FATAL_SIZE} elements")


def _require_health():
    if _is_spoiled:
        raise RuntimeError("the stream is in error")
