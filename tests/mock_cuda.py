"""CUDA's rules, on a machine that needs no GPU.

Inside `mock_cuda()`, the device "cuda" computes on the CPU. A mark on a tensor's storage says that
it is on the GPU, so views share it. A call that CUDA would refuse fails the test, by an error that
no `except Exception` can swallow.

Only calls from Python are seen, and none inside a backward pass. No graph is ever replayed.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
# The host must wait for these, to learn a value or the size of the result.
WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "masked_select", "bincount"),
}
# These take only a shape or a type from their other argument, or copy across devices.
TAKE_ANY_DEVICE = {
    *("copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as"),
    *("__set__", "_has_compatible_shallow_copy_type", "_parse_to"),
}


def require(condition, rule):
    if not condition:
        pytest.fail(f"CUDA would refuse this: {rule}.")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_gpu(device):
    return torch.device(device).type == "cuda"


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_mock_gpu")


def put_on_gpu(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_mock_gpu = True
    return result


def copy_of(tensor, to_gpu):
    return put_on_gpu(tensor.clone()) if to_gpu else tensor.clone()


def grouped_by_device(lists, with_indices, group=torch._C._group_tensors_by_device_and_dtype):
    """Adam sorts its tensors in C++, which sees their real device."""
    groups = group(lists, with_indices).items()
    return {(tensors_in(members)[0].device, dtype): members for (_, dtype), members in groups}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_on_mock_gpu = is_gpu(device)
        return generator

    @property
    def device(self):
        return GPU if self.is_on_mock_gpu else torch.device("cpu")


class Rules(TorchFunctionMode):
    """PyTorch hands it every call, and switches it off while it deals with one."""

    def __init__(self):
        super().__init__()
        self.is_capturing = False
        self.n_graphs = 0

    @contextmanager
    def capture(self, graph, stream=None):
        self.is_capturing = True
        self.n_graphs += 1
        try:
            yield
        finally:
            self.is_capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        match function.__name__:
            case "__get__":
                return self._attribute(function, args[0])
            case "to" | "cpu" | "cuda" | "type_as":
                return self._move(function.__name__, *args, **kwargs)
            case "tensor" | "as_tensor" | "asarray":
                return self._from_data(function, *args, **kwargs)
            case "new_tensor":
                like = {"dtype": args[0].dtype, "device": GPU if on_gpu(args[0]) else "cpu"}
                return self._from_data(torch.tensor, args[1], **like | kwargs)
            case "__getitem__" | "__setitem__":
                return self._index(function, *args)
            case "numpy" | "__array__":
                require(kwargs.get("force") or not on_gpu(args[0]), "NumPy reads a GPU tensor")
                return function(*args, **kwargs)
            case "grad":
                gradients = zip(function(*args, **kwargs), tensors_in(args[1]), strict=True)
                return tuple(g if g is None else copy_of(g, on_gpu(x)) for g, x in gradients)
            case name if name in TAKE_ANY_DEVICE:
                if "copy_" in name and len(set(map(on_gpu, tensors_in(args)))) > 1:
                    require(not self.is_capturing, "a graph copies between devices")
                return function(*args, **kwargs)
        return self._compute(function, args, kwargs)

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if not on_gpu(tensor):
            return value
        pretended = {"device": GPU, "is_cuda": True, "is_cpu": False}
        return put_on_gpu(pretended.get(getattr(getter.__self__, "__name__", None), value))

    def _placed(self, tensor, to_gpu):
        if on_gpu(tensor) == to_gpu:
            return tensor
        require(not self.is_capturing, "a graph copies between devices")
        return copy_of(tensor, to_gpu)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            return self._placed(tensor, to_gpu=name == "cuda")
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if others := tensors_in(args):
            to_gpu = on_gpu(others[0])
        else:
            to_gpu = on_gpu(tensor) if device is None else is_gpu(device)
        moved = self._placed(tensor, to_gpu).to(dtype or tensor.dtype, copy=copy)
        return put_on_gpu(moved) if to_gpu else moved

    def _from_data(self, function, data, *args, device=None, **kwargs):
        was_on_gpu = isinstance(data, torch.Tensor) and on_gpu(data)
        made = function(data, *args, **kwargs)
        if was_on_gpu:
            put_on_gpu(made)
        return made if device is None else self._placed(made, is_gpu(device))

    def _index(self, function, tensor, index, *value):
        """A GPU tensor takes indices from the CPU, and a slice takes values from any device."""
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in tensors_in(parts) if part.ndim]
        if arrays or any(isinstance(part, list) for part in parts):
            operands = [tensor, *(each for each in tensors_in(value) if each.ndim)]
            require(len(set(map(on_gpu, operands))) == 1, "tensors of two devices meet")
        if not on_gpu(tensor):
            require(not any(map(on_gpu, arrays)), "tensors of two devices meet")
            return function(tensor, index, *value)
        if self.is_capturing:
            given = tensors_in(parts, value)
            has_list = any(isinstance(part, list) for part in parts)
            require(all(map(on_gpu, given)) and not has_list, "a graph copies between devices")
            waits = any(part.dtype == torch.bool or not part.ndim for part in tensors_in(parts))
            require(not waits, "a graph waits for the GPU")
        return put_on_gpu(function(tensor, index, *value))

    def _compute(self, function, args, kwargs):
        name, given = function.__name__, tensors_in(args, kwargs)
        to_gpu = any(map(on_gpu, given))
        from_cpu = [tensor for tensor in given if not on_gpu(tensor)]
        if to_gpu:
            # A CPU tensor with no axes counts as a number, unless it is written to.
            is_in_place = name.endswith("_") and not name.endswith("__")
            require(not any(tensor.ndim for tensor in from_cpu), "tensors of two devices meet")
            require(on_gpu(given[0]) or not is_in_place, "tensors of two devices meet")
            require(not (self.is_capturing and name in WAITING), "a graph waits for the GPU")
        if kwargs.get("device") is not None:
            to_gpu = is_gpu(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if to_gpu else kwargs
        if generator := kwargs.get("generator"):
            require(is_gpu(generator.device) == to_gpu, "a generator draws for another device")
        result = function(*args, **kwargs)
        return put_on_gpu(result) if to_gpu else result


@contextmanager
def mock_cuda():
    """Name the device "cuda" to use it. `is_available` is left alone, since libraries cache it."""
    rules = Rules()
    stand_ins = {
        "device_count": lambda: 1,
        "mem_get_info": lambda device: (2**36, 2**36),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
        "manual_seed": torch.default_generator.manual_seed,
        "device": nullcontext,
        "stream": nullcontext,
        "graph": rules.capture,
        **{name: mock.Mock() for name in ("CUDAGraph", "Stream", "synchronize")},
        **{name: mock.Mock() for name in ("current_stream", "default_stream")},
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped_by_device),
        # The rules hold in this thread only, and transformers would read weights in others.
        mock.patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"),
        rules,
    ):
        yield rules
