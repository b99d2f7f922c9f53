"""Backward passes through a model that was built only for inference, in the memory of one block.

Such a model holds tensors from inference mode, which autograd refuses, and it overwrites tensors that the backward pass
needs, which rules out `torch.utils.checkpoint`. Here autograd gets copies of both. The copies are kept in RAM, and a
block keeps only its input: it is run again when the backward pass reaches it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_ALIGNMENT = 8
"""On a GPU, attention pads each row of its mask to a multiple of this, and its backward pass insists on that."""


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _InferenceTensors(TorchFunctionMode):
    """Treats each tensor from inference mode as a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" or torch.is_inference_mode_enabled():
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if not any(tensor.is_inference() for tensor in tensors):
            return func(*args, **kwargs)
        tracked = any(tensor.requires_grad and not tensor.is_inference() for tensor in tensors)
        if (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))) and tensors[0].is_inference():
            with torch.inference_mode(not tracked):  # torch itself refuses a write that would lose a gradient.
                return func(*args, **kwargs)

        def constant(tensor: Tensor) -> Tensor:
            needs_copy = tensor.is_inference() and (tracked or tensor.requires_grad)
            return tensor.detach().clone() if needs_copy else tensor

        args, kwargs = tree_map_only(Tensor, constant, (args, kwargs))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Copy:
    values: Tensor
    device: torch.device
    requires_grad: bool
    padding: int
    """Unused values after each row. A copy drops them, so they are put back."""

    @classmethod
    def of(cls, tensor: Tensor) -> "_Copy":
        is_aligned = tensor.ndim > 1 and all(stride % _ALIGNMENT == 0 for stride in tensor.stride()[:-1])
        padding = -tensor.shape[-1] % _ALIGNMENT if is_aligned else 0
        return cls(tensor.detach().to("cpu", copy=True), tensor.device, tensor.requires_grad, padding)

    def saved(self) -> Tensor:
        if not self.padding:
            return self.values.to(self.device)
        *sides, width = self.values.shape
        return self.values.new_zeros(*sides, width + self.padding, device=self.device)[..., :width].copy_(self.values)

    def argument(self) -> Tensor:
        """Not a leaf, so that a block may overwrite it."""
        return self.saved().detach().requires_grad_(self.requires_grad).clone()


class Replay:
    def __init__(self) -> None:
        self._in_block = False
        self._latest: tuple[object, list[_Copy]] = (None, [])

    @contextmanager
    def tracking(self, keep: Callable[[Tensor], Any] = _Copy.of) -> Iterator[None]:
        """Run the forward pass in this."""
        hooks = saved_tensors_hooks(keep, _Copy.saved)
        with torch.inference_mode(False), torch.enable_grad(), _InferenceTensors(), hooks:
            yield

    def block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward` through this."""
        if self._in_block:
            return forward(*args, **kwargs)
        given, count = tree_map_only(Tensor, _Copy.of, (args, kwargs)), itertools.count()

        def fetch(index: int) -> Tensor:
            if self._latest[0] is not given:
                self._latest = (given, [])
                with self.tracking(lambda tensor: self._latest[1].append(_Copy.of(tensor))):
                    self._run(forward, *tree_map_only(_Copy, _Copy.argument, given))
            if len(self._latest[1]) != total:
                raise RuntimeError("a block took another path when it was run again")
            return self._latest[1][index].saved()

        with saved_tensors_hooks(lambda tensor: next(count), fetch):
            result = self._run(forward, args, kwargs)
        total = next(count)
        return result

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._in_block = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_block = False


def blocks_of(model: nn.Module) -> list[nn.Module]:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list({id(block): block for blocks in lists for block in blocks.children() if block._modules}.values())
