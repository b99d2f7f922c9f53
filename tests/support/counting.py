"""Run a model of real size without its memory, and count the bytes. The meta device stands for the card."""

import collections
import contextlib
import weakref
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quant_core.calibration import moments, sharing

aten = torch.ops.aten


class Count(TorchDispatchMode):
    """Every value that is asked for is 1, and every mask selects all rows."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.to_ram, self._known = collections.Counter(), collections.Counter(), 0, set()

    def _free(self, place, size, key):
        self.live[place] -= size
        self._known.discard(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (aten._local_scalar_dense.default, aten.item.default):
            return 1.0
        if function is aten.index.Tensor and [getattr(index, "dtype", None) for index in args[1]] == [torch.bool]:
            function, args = aten.clone.default, args[:1]
        result = function(*args, **(kwargs or {}))
        made = [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
        given = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)] if made else []
        for tensor in made:
            storage, place = tensor.untyped_storage(), "ram" if tensor.fake_device.type == "cpu" else "card"
            key, size = storage._cdata, storage.nbytes()
            if key not in self._known and all(key != other.untyped_storage()._cdata for other in given):
                self._known.add(key)
                self.live[place] += size
                self.peak[place] = max(self.peak[place], self.live[place])
                self.to_ram += size * (place == "ram" and any(other.fake_device.type == "meta" for other in given))
                weakref.finalize(storage, self._free, place, size, key)
        return result


class FusedRmsNorm(torch.autograd.Function):
    """As on a card, it keeps only its input."""

    forward = staticmethod(lambda context, x: (context.save_for_backward(x), x.clone())[1])
    backward = staticmethod(lambda context, gradient: gradient * context.saved_tensors[0])


@contextlib.contextmanager
def without_values():
    """Inputs are told apart by their storage, which finds fewer that are equal than their values would."""
    marks = iter(range(10**9))

    def fingerprint(name, x):
        storage = x.untyped_storage()
        return vars(storage).setdefault("mark", next(marks))

    def attention(q, k, v, **_):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    functional = torch.nn.functional
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),  # The meta device has none.
        mock.patch.object(moments, "on_device_or_cpu", lambda work, device: (work(device), "")),
        mock.patch.object(sharing, "fingerprint", fingerprint),
        mock.patch.object(functional, "scaled_dot_product_attention", attention),
        mock.patch.object(functional, "rms_norm", lambda x, *_, **__: FusedRmsNorm.apply(x)),
    ):
        yield
