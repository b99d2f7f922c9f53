"""What a job's result depends on, as plain data. Anything that might hide a difference makes it unknown."""

import contextlib
import enum
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_sampling
import torch
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor, nn

from quant_core.checkpoints.identity import SourceFiles, key_for, tensor_digest
from quant_core.errors import QuantError
from quant_core.kernels.measurements import device_name
from quant_core.support.cancel import check_cancel
from quant_core.tensor import is_packed, is_plain

from ..runtime.model import compute_dtype, source_paths
from ..runtime.patcher import CALLBACK_KEY

_PLAIN = (str, int, float, torch.dtype, torch.device, enum.Enum, type(None))
_WHILE_RUNNING = (
    "object_patches",
    "model_options",
    "weight_wrapper_patches",
    "wrappers",
    "injections",
    "hook_patches",
    "forced_hooks",
    "additional_models",
)


class _Unknown(Exception):
    pass


@dataclass(frozen=True)
class Outline:
    """A value that only shades the result. In it, a function or an unknown object counts by its name."""

    value: Any


def _host_mapping(tensor: Tensor) -> Any:
    """ComfyUI's read-only mapping of the file that the tensor lies in, if it does."""
    return getattr(tensor.untyped_storage(), "_comfy_tensor_mmap_refs", (None,))[0]


def _plain_tensors(weight: Any) -> tuple[Tensor, ...]:
    return weight.layout_cls.get_plain_tensors(weight) if is_packed(weight) else (weight,)


class Sources:
    """The files that a patcher's weights are mapped from."""

    def __init__(self, patcher: Any) -> None:
        self.is_lazy = getattr(patcher.model, "quant_core_lazy", False)
        loaded: SourceFiles | None = getattr(patcher.model, "quant_core_files", None)
        paths = loaded.paths if loaded else source_paths(patcher) * patcher.is_dynamic()
        self.files = loaded if loaded and self.is_lazy else SourceFiles(paths)
        is_current = loaded is None or loaded.versions == self.files.versions
        self._versions = self.files.versions if is_current else None
        self._is_used = self.is_lazy
        self._borrowed: list[tuple[Tensor, str]] = []
        """Tensors that are mapped from other files, such as LoRAs, and their digests."""

    def check(self) -> None:
        self.files.check()
        if any(tensor_digest(tensor) != digest for tensor, digest in self._borrowed):
            raise QuantError(
                "A LoRA's file changed while it was being read, so the result was dropped. "
                "Wait until the file is complete, and run again."
            )

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether it is mapped from one of the files, and not from another, or from an older one of the same name."""
        with contextlib.suppress(OSError, AttributeError, TypeError):
            mapping, content = tensor.untyped_storage()._comfy_tensor_mmap_refs  # type: ignore[attr-defined]
            files = [path.stat() for path in self.files.paths if self._versions]
            if sys.platform == "win32":  # There a mapped file cannot be replaced.
                return any(file.st_size == len(content.obj) for file in files)
            return any(os.path.samestat(file, os.fstat(mapping.get_file_handle())) for file in files)
        return False

    def release(self, weight: Tensor) -> None:
        """Give back the pages that reading the weight brought in. The system can read them again."""
        self.files.release_pages()
        for tensor in _plain_tensors(weight):
            if (mapping := _host_mapping(tensor)) is not None:
                mapping.bounce()

    def _tensor(self, tensor: Any) -> object:
        """Nothing can change a read-only mapping but its file, so samples suffice where that is known."""
        check_cancel()
        if self.is_lazy or tensor.is_meta:
            return [tuple(tensor.shape), tensor.dtype]
        if not is_packed(tensor) and not is_plain(tensor):
            raise _Unknown
        digests = [tensor.params.spec] if is_packed(tensor) else []
        for part in _plain_tensors(tensor):
            is_own = self._is_own(part)
            self._is_used |= is_own
            digests.append(tensor_digest(part, whole=not is_own))
            if not is_own and _host_mapping(part) is not None:
                self._borrowed.append((part, digests[-1]))
        return digests

    def _data(self, value: Any) -> object:
        if isinstance(value, Outline):
            return self._outline(value.value)
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if getattr(value, "is_nested", False):  # A latent of pictures and sound.
            return self._data(list(value.unbind()))
        if isinstance(value, Mapping):
            return [[repr(key), self._data(item)] for key, item in value.items()]
        if isinstance(value, list | tuple | set):
            return [type(value).__name__, *map(self._data, sorted(value) if isinstance(value, set) else value)]
        if isinstance(value, WeightAdapterBase):
            return [type(value).__module__, type(value).__name__, self._data(value.weights)]
        classes = type(value).__mro__
        if isinstance(value, nn.Module) and any(cls.__module__ == comfy.model_sampling.__name__ for cls in classes):
            return [[f"{cls.__module__}.{cls.__qualname__}" for cls in classes], self._data(vars(value))]
        raise _Unknown

    def _outline(self, value: Any) -> object:
        if isinstance(value, Mapping):
            return [[str(key), self._outline(item)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(self._outline, value))
        try:
            return self._data(value)
        except _Unknown:
            return getattr(value, "__qualname__", type(value).__qualname__)

    def identify(self, *values: Any) -> str | None:
        """None if one of the values holds a function, or an object of a kind that is not known here."""
        with contextlib.suppress(_Unknown):
            data = self._data(values)
            if self._versions or not self._is_used:
                return key_for([data, self._versions if self._is_used else None])
        return None


def running_state(patcher: Any, model: Any) -> list[Any]:
    """All that decides what a patcher computes. `model` is a copy of its tree, with nothing applied."""
    return [running_settings(patcher, model), model.state_dict(), patcher.patches]


def running_settings(patcher: Any, model: Any) -> list[Any]:
    config = getattr(model, "model_config", None)
    callbacks = [
        f for by_key in patcher.callbacks.values() for key, fs in by_key.items() if key != CALLBACK_KEY for f in fs
    ]
    hooks = [hook for m in model.modules() for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    return [
        [
            type(model).__name__,
            type(config).__name__,
            getattr(config, "unet_config", None),
            getattr(model, "model_sampling", None),
        ],
        [device_name(patcher.load_device), compute_dtype(patcher), callbacks, hooks],
        [module.forward for module in model.modules() if "forward" in vars(module)],
        [getattr(patcher, name) for name in _WHILE_RUNNING],
    ]
