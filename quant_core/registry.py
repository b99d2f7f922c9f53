"""The registry of backends and quantization methods, which other packs can extend."""

import dataclasses
import importlib
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import QuantError, nearest

if TYPE_CHECKING:
    from .backends.base import QuantBackend

B = TypeVar("B", bound="type[QuantBackend]")
DEFAULT_METHOD = "comfy_kitchen_int8_w8a8"
SHORT_NAMES = {
    "int8": DEFAULT_METHOD,
    **{f"w{bits}a8": f"comfy_kitchen_int{bits}_w{bits}a8" for bits in (6, 5, 4, 3)},
    "nvfp4": "fouroversix_nvfp4",
    "fp8": "comfy_kitchen_fp8_w8a8",
    "mxfp8": "comfy_kitchen_mxfp8",
}
"""The method that is recommended for each format. ComfyUI's own dialect holds them all."""
_GGUF_TYPE = re.compile(r"(?<![a-z\d])[it]?q(?P<bits>[1-68])(_?(xxs|xs|nl|xl|[01ksml]))*(?![a-z\d])", re.IGNORECASE)
_ALIASES = {"w8a8": "int8", **{f"int{bits}": f"w{bits}a8" for bits in (6, 5, 4, 3)}}


@dataclasses.dataclass(frozen=True)
class QuantMethodSpec:
    """A registered method: the name of its backend, and how to configure that."""

    backend: str
    config_factory: Callable[[dict[str, Any]], Any]
    """Takes the user's options, and gives the config that the backend is built from."""
    label: str = ""
    priority: int = 100
    """Lists show the methods from the lowest number up."""


@dataclasses.dataclass(frozen=True)
class Option:
    """One option of a method, for help texts and for the nodes' widgets."""

    name: str
    default: Any
    help: str = ""
    choices: tuple[Any, ...] = ()


QUANT_BACKENDS: "dict[str, type[QuantBackend]]" = {}
QUANT_METHODS: dict[str, QuantMethodSpec] = {}


def insert_by_priority(table: dict[str, Any], name: str, entry: Any) -> None:
    """Keep the table in the order of its entries' `priority`. Those of one priority stay in the order they came."""
    entries = sorted({**table, name: entry}.items(), key=lambda item: item[1].priority)
    table.clear()
    table.update(entries)


def register_quant_backend(name: str) -> Callable[[B], B]:
    """A decorator for a subclass of `QuantBackend`."""

    def register(backend: B) -> B:
        backend.name = name
        QUANT_BACKENDS[name] = backend
        return backend

    return register


def register_quant_method(
    name: str, backend: str, config_factory: Callable[[dict[str, Any]], Any], label: str = "", priority: int = 100
) -> None:
    insert_by_priority(QUANT_METHODS, name, QuantMethodSpec(backend, config_factory, label, priority))


def full_name(name: str) -> str:
    """Return a method's full name, given its short or its full name."""
    is_short = isinstance(name, str) and name not in QUANT_METHODS
    return SHORT_NAMES.get(_ALIASES.get(name, name), name) if is_short else name


def _suggestion(text: str) -> str:
    """A method that has the text as a word of its name, the recommended ones first; or else the nearest name."""
    names = [*SHORT_NAMES.values(), *QUANT_METHODS]
    if worded := [name for name in names if text in name.split("_")]:
        return worded[0]
    return full_name(nearest(text, [*SHORT_NAMES, *QUANT_METHODS], 1)[0])


def gguf_advice(text: str) -> str:
    """Return advice for someone who asks for GGUF. For a type such as Q4_K_M, name the method of that size."""
    by_bits = {"3": "w3a8", "4": "w4a8", "5": "w5a8", "6": "w6a8", "8": "int8"}
    if not (kind := _GGUF_TYPE.search(text)):
        sizes = ", ".join(f"{method} for Q{bits}" for bits, method in by_bits.items())
        return f"Quant Core reads GGUF, but does not write it. These methods have about the same sizes: {sizes}."
    name, method = kind[0].upper(), by_bits.get(kind["bits"])
    nearest_size = (
        f"{method} has about the size of {name}" if method else f"w3a8 is the smallest, but larger than {name}"
    )
    return f"Quant Core reads GGUF, but does not write it. The method {nearest_size}."


def find_method(name: object) -> QuantMethodSpec:
    importlib.import_module(".backends", __package__)  # That registers the built-in ones.
    if not isinstance(name, str) or full_name(name) not in QUANT_METHODS:
        if _GGUF_TYPE.search(str(name)) or "gguf" in str(name).lower():
            raise QuantError(gguf_advice(str(name)))
        raise QuantError(
            f"Unknown method {name!r}. Did you mean {_suggestion(str(name))}? The methods are: "
            f"{', '.join(QUANT_METHODS)}. The recommended ones have short names: {', '.join(SHORT_NAMES)}."
        )
    return QUANT_METHODS[full_name(name)]


def build_backend(method: str, options: Mapping[str, Any]) -> "QuantBackend":
    spec = find_method(method)
    if spec.backend not in QUANT_BACKENDS:
        raise QuantError(
            f"The method {method} names the unknown backend {spec.backend!r}. Register it with "
            f"register_quant_backend, or use one of: {', '.join(QUANT_BACKENDS)}."
        )
    return QUANT_BACKENDS[spec.backend](spec.config_factory(dict(options)))


def method_options(name: str) -> list[Option]:
    """A method's options, read from its default config: a dataclass, a dict or a plain object."""
    config = find_method(name).config_factory({})
    if dataclasses.is_dataclass(config):
        fields = [field for field in dataclasses.fields(config) if field.init]
        return [
            Option(f.name, getattr(config, f.name), f.metadata.get("help", ""), f.metadata.get("choices", ()))
            for f in fields
        ]
    values = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    return [Option(key, value) for key, value in values.items()]


def describe_quant_method(name: str) -> None:
    """Print a method's backend, its label, and each option with its default."""
    spec = find_method(name)
    lines = [full_name(name), f"  backend: {spec.backend}", f"  label: {spec.label}"]
    lines += [f"  short name: {short}" for short, full in SHORT_NAMES.items() if full == full_name(name)]
    options = method_options(name)
    lines.append("  options (backend_config_kwargs):" if options else "  options: none")
    for option in options:
        choices = f" One of: {', '.join(map(str, option.choices))}." if option.choices else ""
        lines.append(f"    {option.name} = {option.default!r}  {option.help}{choices}".rstrip())
    print("\n".join(lines))
