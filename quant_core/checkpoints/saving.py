"""Save a module whose layers are packed."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ..comfy_format.identity import ReleasedLoader, identify
from ..dialects.adoption import adopt
from ..errors import QuantError, some
from ..tensor import is_plain
from . import files, state
from .opening import Location


def with_header(tensors: Mapping[str, Tensor], linears: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and quantization header entries, with a guard if ComfyUI's loader would misread it."""
    identity = identify(tensors)
    if identity.family or identity.in_diffusers_names:
        return state.guarded(tensors, ReleasedLoader(identity, tensors), linears)
    return dict(tensors), state.header_entry(tensors)


def save_quantized(
    model: nn.Module, path: Location, metadata: Mapping[str, str] | None = None, overwrite: bool = False
) -> Path:
    """Write the safetensors file that `load_prequantized` reads. It is written atomically, one tensor at a time."""
    if not isinstance(model, nn.Module):
        raise QuantError(f"save_quantized takes a module, not a {type(model).__name__}. Pass the model itself.")
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise QuantError("A file's metadata holds only text. Turn its keys and values into strings.")
    tensors = {key: adopt(v) if isinstance(v, QuantizedTensor) else v for key, v in model.state_dict().items()}
    if other := [
        k
        for k, v in tensors.items()
        if not isinstance(v, Tensor) or not (isinstance(v, QuantizedTensor) or is_plain(v))
    ]:
        raise QuantError(
            f"{some(other)} cannot be saved by save_quantized, because another library or backend made it. "
            "Save the tensors and metadata that the config's flatten_state_dict returns instead."
        )
    if empty := [key for key, value in tensors.items() if value.is_meta]:
        raise QuantError(f"{some(empty)} is on the meta device, and has no values to save. Load the weights first.")
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    tensors, entries = with_header(tensors, linears)
    return files.write_file(
        Path(path), tensors, state.without_quantization(metadata or {}) | entries, overwrite=overwrite
    )
