"""The tables of backends and methods."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import QuantError, nearest

if TYPE_CHECKING:
    from .backends.base import QuantBackend

B = TypeVar("B", bound="type[QuantBackend]")


@dataclasses.dataclass(frozen=True)
class QuantMethodSpec:
    backend: str
    config_factory: Callable[[dict[str, Any]], Any]
    """Takes the user's options, and gives the config that the backend is built from."""
    label: str = ""
    priority: int = 100
    """Lists show the methods from the lowest number up."""


@dataclasses.dataclass(frozen=True)
class Option:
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


def find_method(name: object) -> QuantMethodSpec:
    if not isinstance(name, str) or name not in QUANT_METHODS:
        raise QuantError(
            f"Unknown method {name!r}. Did you mean {nearest(str(name), QUANT_METHODS, 1)[0]}? "
            f"The methods are: {', '.join(QUANT_METHODS)}."
        )
    return QUANT_METHODS[name]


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
    lines = [name, f"  backend: {spec.backend}", f"  label: {spec.label}"]
    options = method_options(name)
    lines.append("  options (backend_config_kwargs):" if options else "  options: none")
    for option in options:
        choices = f" One of: {', '.join(map(str, option.choices))}." if option.choices else ""
        lines.append(f"    {option.name} = {option.default!r}  {option.help}{choices}".rstrip())
    print("\n".join(lines))
