"""Plain tensors that say they are on cuda:0. Each operation runs on the CPU, over the same bytes."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
COPIES = {aten.copy_.default, aten._to_copy.default}
TAKE_BOTH_DEVICES = {
    aten.copy_.default,
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
}
COMPOSITE = {aten.to, aten.type_as, aten.item, aten.is_nonzero}
PRODUCTS = {aten.mm, aten.bmm, aten.matmul, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
MASK_ALIGNMENT = 8
ANSWERS = {
    aten._has_compatible_shallow_copy_type.default: True,
    aten.record_stream.default: None,
    aten.is_pinned.default: False,
}
ON_THE_CPU = {
    aten._int_mm.default: lambda a, b: (a.double() @ b.double()).int(),
    aten._fused_rms_norm_backward.default: torch._decomp.decomposition_table[aten._fused_rms_norm_backward.default],
}


@dataclass
class Ledger:
    used: int = 0
    """Bytes of ordinary allocations on the card."""
    uploads: int = 0
    on_allocation: object = id
    """Is called with the storage of each of those."""

    def free(self, size):
        self.used -= size


LEDGER = Ledger()


def card_storage(storage, counted=True):
    on_card = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CARD, storage.nbytes())
    on_card.host = storage
    if counted:
        LEDGER.used += storage.nbytes()
        weakref.finalize(storage, LEDGER.free, storage.nbytes())
        LEDGER.on_allocation(storage)
    return on_card


def card_tensor(storage, like):
    facts = {"nbytes": storage.nbytes(), "data_ptr": storage.data_ptr(), "device": CARD, "dtype": like.dtype}
    facts |= {"size": tuple(like.shape), "stride": like.stride(), "storage_offset": like.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(facts, storage)


def refuse_as_cuda_does(function, args, kwargs, tensors):
    if (
        function not in TAKE_BOTH_DEVICES
        and any(t.is_cuda for t in tensors)
        and any(t.is_cpu and t.ndim for t in tensors)
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {function}")
    if function is aten.index.Tensor and args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if function is aten._int_mm.default and (len(args[0]) <= 16 or args[0].shape[1] % 8 or args[1].shape[1] % 8):
        raise RuntimeError("_int_mm on CUDA needs more than 16 rows, and sides that are multiples of 8")
    is_attention_backward = function is aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    mask = kwargs.get("attn_mask") if is_attention_backward else None
    if mask is not None and mask.stride(-2) % MASK_ALIGNMENT:
        raise RuntimeError("attn_bias is not correctly aligned")


def with_tf32(function, args):
    """While TF32 is on, the two factors of a float32 product keep only 10 bits of their mantissas."""
    is_on = torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.cuda.get_device_capability() >= (8, 0)
    if not is_on or function._overloadpacket not in PRODUCTS or args[-1].dtype != torch.float32:
        return args
    return (*args[:-2], *(((factor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for factor in args[-2:]))


class Call:
    """Takes one operation's tensors to the CPU, and its results back."""

    def __init__(self, result_is_on_card):
        self.result_is_on_card, self.arguments, self.storages = result_is_on_card, {}, {}

    def to_host(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            storage = value.untyped_storage()
            twin = torch.empty(0, dtype=value.dtype, device=CPU).set_(
                storage.host, value.storage_offset(), value.shape, value.stride()
            )
            self.arguments[id(twin)], self.storages[storage.host._cdata] = (twin, value), storage
            return twin
        return CPU if isinstance(value, torch.device) and value.type == "cuda" else value

    def to_card(self, value):
        if id(value) in self.arguments:
            return self.arguments[id(value)][1]
        if not isinstance(value, torch.Tensor) or not self.result_is_on_card or value.is_meta:
            return value
        storage = value.untyped_storage()
        if storage._cdata not in self.storages:
            self.storages[storage._cdata] = card_storage(storage)
        return card_tensor(self.storages[storage._cdata], value)


class OnCard(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors):
            return NotImplemented  # The subclass takes it apart first.
        if function._overloadpacket in (aten.pin_memory, aten._pin_memory):
            return args[0].clone()
        has_card_tensor = any(tensor.is_cuda for tensor in tensors)
        if not has_card_tensor and not any(isinstance(leaf, torch.device) and leaf.type == "cuda" for leaf in leaves):
            return function(*args, **kwargs)
        if function in ANSWERS:
            return ANSWERS[function]
        if function._overloadpacket in COMPOSITE:
            with self:
                return function.decompose(*args, **kwargs)
        refuse_as_cuda_does(function, args, kwargs, tensors)
        target = args[0].device if function is aten.copy_.default else kwargs.get("device")
        call = Call(target.type == "cuda" if target else has_card_tensor)
        if function in COPIES and call.result_is_on_card and tensors[-1].is_cpu:
            LEDGER.uploads += 1
        host_args, host_kwargs = tree_map(call.to_host, (args, kwargs))
        result = ON_THE_CPU.get(function, function)(*with_tf32(function, host_args), **host_kwargs)
        if function.is_view and tensors[0].is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(tensors[0].is_inference()):  # A view is of its base's kind.
                return tree_map(call.to_card, result)
        return tree_map(call.to_card, result)
