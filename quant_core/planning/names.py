"""Patterns that select layers by name, as users type them in `target_modules`, `exclude_modules` and rules."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..comfy_format.prefixes import CHECKPOINT, PATCHER
from ..errors import QuantError, cut, nearest
from ..support.patterns import TimeLimitedPattern
from .typed import DOT_OR_NOT, MOST_NAMES, QUOTES, ambiguous, names_in

_MOST_WITHOUT_INDEX, _LONGEST_NAME = 16, 1000
_LONGEST_TEXT, _MOST_SEARCHED, _MOST_NAMED = 1 << 20, 2000, 4
"""Limits on a list: its characters, its wildcards and regular expressions, and the unmatched names reported."""
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


@dataclass(frozen=True)
class Pattern:
    """One name, wildcard or regular expression."""

    text: str
    regex: re.Pattern[str] | TimeLimitedPattern
    prefix: str = ""
    """The name may also be typed with this in front."""
    parents: bool = False
    """Whether naming a module also selects the layers inside it."""

    def matches(self, name: str) -> bool:
        return bool(self.regex.fullmatch(name) or (self.prefix and self.regex.fullmatch(self.prefix + name)))


def dotted_runs(name: str) -> set[str]:
    """Return every run of consecutive parts of the name. These are all the plain texts that could select it."""
    parts = name.split(".")
    return {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}


def _regular(line: str) -> Pattern:
    return Pattern(line, TimeLimitedPattern(line.removeprefix("re:").strip(), line))


def _dotted(text: str, parents: bool) -> Pattern:
    if len(text) > _LONGEST_NAME:
        raise QuantError(f"'{cut(text, 80)}' is past the {_LONGEST_NAME} characters of a layer's name. Shorten it.")
    body = ".*".join(map(re.escape, re.split(r"\*+", text))).replace(DOT_OR_NOT, r"\.?")
    whole = rf"(.*\.)?{body}" + (r"(\..*)?" if parents else "")
    shown = text.replace(DOT_OR_NOT, ".")
    return Pattern(shown, re.compile(whole) if _is_plain(text) else TimeLimitedPattern(whole, shown), "", parents)


def _is_plain(text: str) -> bool:
    return "*" not in text and DOT_OR_NOT not in text and not text.startswith("re:")


def _too_many() -> QuantError:
    return QuantError(
        f"The list of layers is past its limit of {_LONGEST_TEXT >> 20} MiB, {MOST_NAMES} names, or {_MOST_SEARCHED} "
        "wildcards and regular expressions. Name whole blocks, or use *."
    )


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
        """The nodes' form: lists of names, which may be parents, and `re:` lines."""
        texts, earlier = dict[str, None](), ""
        if len(text) > _LONGEST_TEXT:
            raise _too_many()
        for line in text.translate(_INVISIBLE).splitlines():
            if (bare := (line := line.strip()).rstrip(",;").strip(QUOTES)).lower().startswith("re:"):
                texts[f"re:{bare[3:]}"], earlier = None, ""
                continue
            for count, name in enumerate(names_in(line, earlier)):
                earlier = name.removeprefix(CHECKPOINT).removeprefix(PATCHER).removesuffix(".weight")
                texts[earlier] = None
                if max(count, len(texts)) > MOST_NAMES:
                    raise _too_many()
        if "*" in texts and len(texts) > 1:
            raise ambiguous(text.strip(), "* alone for all layers, or inside a name, as in double_blocks.*.img_mlp")
        if sum(not _is_plain(text) for text in texts) > _MOST_SEARCHED:
            raise _too_many()
        return cls(tuple(_regular(text) if text.startswith("re:") else _dotted(text, True) for text in texts if text))

    def also_behind(self, prefix: str) -> "Names":
        return Names(tuple(replace(pattern, prefix=prefix) for pattern in self.patterns))

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __str__(self) -> str:
        return ", ".join(pattern.text for pattern in self.patterns)

    @cached_property
    def _by_text(self) -> dict[str | None, list[Pattern]]:
        """Index the patterns by their text, so a long list needs no search. Wildcards and `re:` are under None."""
        index: dict[str | None, list[Pattern]] = {}
        for pattern in self.patterns:
            key = None if isinstance(pattern.regex, TimeLimitedPattern) else pattern.text
            index.setdefault(key, []).append(pattern)
        return index

    def _matching(self, name: str) -> Iterator[Pattern]:
        tried: Iterable[Pattern] = self.patterns
        if len(self.patterns) > _MOST_WITHOUT_INDEX:
            tried = (
                p for text in (None, *dotted_runs(self.patterns[0].prefix + name)) for p in self._by_text.get(text, ())
            )
        return (pattern for pattern in tried if pattern.matches(name))

    def matches(self, name: str) -> bool:
        return any(self._matching(name))

    def refuse_loose_numbers(self, names: Sequence[str]) -> None:
        """Refuse a name that starts with a number if it matches under different parents, which is ambiguous."""
        for pattern in (p for p in self.patterns if p.parents and p.text.partition(".")[0].isdigit()):
            number = pattern.text.partition(".")[0]
            before = re.compile(rf"([^.]+)\.{number}(?![^.])")
            matches = (before.search(name) for name in names if pattern.matches(name))
            if len(ways := dict.fromkeys(f"{match[1]}.{pattern.text}" for match in matches if match)) > 1:
                raise ambiguous(pattern.text, " or ".join(list(ways)[:_MOST_NAMED]))

    def unmatched(self, names: Sequence[str]) -> list[str]:
        """A sentence, with the nearest names, for each pattern that matches none of `names`."""
        matched = {pattern.text for name in names for pattern in self._matching(name)}
        missed = [pattern for pattern in self.patterns if pattern.text not in matched]
        sentences = [
            f"'{cut(pattern.text, 80)}' matches no layer. The nearest names are: {', '.join(_suggest(pattern, names))}."
            for pattern in missed[:_MOST_NAMED]
        ]
        if len(missed) > _MOST_NAMED:
            sentences.append(f"{len(missed) - _MOST_NAMED} more names match no layer.")
        return sentences


def _suggest(pattern: Pattern, names: Sequence[str]) -> list[str]:
    """Return the names nearest to a pattern, comparing it with runs of as many dotted parts as it has."""
    length = pattern.text.count(".") + 1
    examples: dict[str, str] = {}
    for name in names:
        parts = name.split(".")
        for start in range(max(1, len(parts) - length + 1)):
            run = ".".join(parts[start : start + length])
            examples.setdefault(run, run if pattern.parents else name)
    return list(dict.fromkeys(examples[run] for run in nearest(pattern.text, examples)))
