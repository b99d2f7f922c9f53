"""What was done to each layer, as text."""

import math
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, int]
    size: int
    """Bytes of the weight as it now is."""
    method: str = ""
    """Empty for a layer in float."""
    error: float | None = None
    note: str = ""

    def outcome(self) -> str:
        if not self.method:
            return f"float: {self.note}" if self.note else "float"
        error = "" if self.error is None else f"error {self.error:.2%}"
        return ", ".join(part for part in (self.method, error, self.note) if part)


def format_size(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size / 1024:.1f} KiB"


@dataclass
class Report:
    rows: list[Row]
    size: int
    """Bytes of the whole model."""
    parameters: int
    size_before: int | None = None
    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stock: bool | None = None
    """Whether ComfyUI opens the saved file without this pack. None if that is not known."""

    @property
    def packed(self) -> list[Row]:
        return [row for row in self.rows if row.method]

    def bits(self) -> float:
        """For each weight of the whole model."""
        return 8 * self.size / max(1, self.parameters)

    def packed_bits(self) -> float | None:
        """For each weight of the quantized layers, if there are any."""
        weights = sum(math.prod(row.shape) for row in self.packed)
        return 8 * sum(row.size for row in self.packed) / weights if weights else None

    def errors(self) -> tuple[float, float, str] | None:
        """The mean error, the worst, and the name of its layer, if any was measured."""
        errors = [(row.error, row.name) for row in self.packed if row.error is not None]
        return (sum(error for error, _ in errors) / len(errors), *max(errors)) if errors else None

    def __str__(self) -> str:
        packed = self.packed
        size = format_size(self.size)
        if self.size_before:
            size = f"{format_size(self.size_before)} before, {size} after ({self.size / self.size_before:.0%})"
        bits = f"{self.bits():.2f} in the whole model"
        if packed_bits := self.packed_bits():
            bits = f"{packed_bits:.2f} in the quantized layers, {bits}"
        counts = [f"{count} {method}" for method, count in Counter(row.method for row in packed).items()]
        lines = [
            f"Size: {size}",
            f"Bits per weight: {bits}",
            f"Layers: {', '.join([*counts, f'{len(self.rows) - len(packed)} in float'])}",
        ]
        if errors := self.errors():
            mean, worst, name = errors
            lines.append(f"Weight error: {mean:.2%} on average, {worst:.2%} at worst ({name})")
        lines += [*self.facts, *(f"Warning: {warning}" for warning in self.warnings), ""]
        width = max((len(row.name) for row in self.rows), default=0)
        return "\n".join(lines + [f"{row.name:<{width}}  {row.outcome()}" for row in self.rows])
