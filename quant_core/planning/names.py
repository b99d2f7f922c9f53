"""Layer names as people type them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..comfy_format.prefixes import CHECKPOINT, PATCHER
from ..errors import QuantError, nearest

_FEW = 16
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


@dataclass(frozen=True)
class Pattern:
    text: str
    regex: re.Pattern[str]
    prefix: str = ""
    """The name may also be typed with this in front."""

    def matches(self, name: str) -> bool:
        return bool(self.regex.fullmatch(name) or (self.prefix and self.regex.fullmatch(self.prefix + name)))


def dotted_runs(name: str) -> set[str]:
    """Every run of whole components: all the texts without a wildcard that could select the layer."""
    parts = name.split(".")
    return {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}


def _regular(line: str) -> Pattern:
    try:
        return Pattern(line, re.compile(line.removeprefix("re:").strip()))
    except re.error as error:
        raise QuantError(f"'{line}' is not a valid regular expression: {error}. Correct it, or use *.") from error


def _dotted(text: str, parents: bool) -> Pattern:
    body = ".*".join(map(re.escape, re.split(r"\*+", text)))
    return Pattern(text, re.compile(rf"(.*\.)?{body}" + (r"(\..*)?" if parents else "")))


@dataclass(frozen=True)
class Names:
    """A list of patterns. One matches a layer's whole dotted name or a dotted tail of it, never a mere substring."""

    patterns: tuple[Pattern, ...] = ()

    @classmethod
    def exact(cls, names: Iterable[str]) -> "Names":
        """The library's form, in which a parent does not select the layers below it."""
        return cls(tuple(_regular(name) if name.startswith("re:") else _dotted(name, False) for name in names))

    @classmethod
    def parse(cls, text: str) -> "Names":
        """The nodes' form: names between commas or line ends, which may be parents, and `re:` lines."""
        patterns = []
        for line in text.translate(_INVISIBLE).splitlines():
            line = line.strip()
            if line.strip(_QUOTES).startswith("re:"):
                patterns.append(_regular(line.strip(_QUOTES)))
                continue
            for item in re.split("[,\uff0c]", line):
                name = re.sub(rf"[\s\[\]{_QUOTES}]", "", item).strip(".")
                name = name.removeprefix(CHECKPOINT).removeprefix(PATCHER).removesuffix(".weight")
                if name.startswith("re:"):
                    raise QuantError(f"'{item.strip()}' follows a comma. Put a regular expression on its own line.")
                if name:
                    patterns.append(_dotted(name, parents=True))
        return cls(tuple(patterns))

    def also_behind(self, prefix: str) -> "Names":
        return Names(tuple(replace(pattern, prefix=prefix) for pattern in self.patterns))

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __str__(self) -> str:
        return ", ".join(pattern.text for pattern in self.patterns)

    @cached_property
    def _by_text(self) -> dict[str | None, list[Pattern]]:
        """The patterns by their text, so that a long list takes no search. None holds the wildcards and the `re:`."""
        index: dict[str | None, list[Pattern]] = {}
        for pattern in self.patterns:
            is_plain = "*" not in pattern.text and not pattern.text.startswith("re:")
            index.setdefault(pattern.text if is_plain else None, []).append(pattern)
        return index

    def _matching(self, name: str) -> Iterator[Pattern]:
        tried: Iterable[Pattern] = self.patterns
        if len(self.patterns) > _FEW:
            tried = (
                p for text in (None, *dotted_runs(self.patterns[0].prefix + name)) for p in self._by_text.get(text, ())
            )
        return (pattern for pattern in tried if pattern.matches(name))

    def matches(self, name: str) -> bool:
        return any(self._matching(name))

    def unmatched(self, names: Sequence[str]) -> list[str]:
        """A sentence, with the nearest names, for each pattern that matches none of `names`."""
        matched = {pattern.text for name in names for pattern in self._matching(name)}
        return [
            f"'{pattern.text}' matches no layer. The nearest names are: {', '.join(_suggest(pattern.text, names))}."
            for pattern in self.patterns
            if pattern.text not in matched
        ]


def _suggest(text: str, names: Sequence[str]) -> list[str]:
    """Compare like with like: runs of as many components as were typed. Each is shown as a whole name."""
    length = text.count(".") + 1
    examples: dict[str, str] = {}
    for name in names:
        parts = name.split(".")
        for start in range(max(1, len(parts) - length + 1)):
            examples.setdefault(".".join(parts[start : start + length]), name)
    return list(dict.fromkeys(examples[run] for run in nearest(text, examples)))
