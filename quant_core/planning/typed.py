"""Splits a typed line into single layer names, expanding its lists, ranges and alternatives."""

import re
from collections.abc import Iterator

from ..errors import QuantError, cut

QUOTES = "\"'`\u2018\u2019\u201c\u201d"
MOST_NAMES = 20_000
DOT_OR_NOT = "\0"
"""Marks an optional dot before a bracketed number: `blocks[1]` means `blocks.1`, but `linear[1]` means `linear1`."""
_BETWEEN = r"\s,;|\uff0c\uff1b\u3001"
_GROUP = re.compile(r"[\[{(]([^\[\]{}()]*)[\]})]")
_ITEM = re.compile(rf"(?:{_GROUP.pattern}|[^{_BETWEEN}])+")
_SPAN = r"(\d{1,6})-(\d{1,6})"
_RANGE = re.compile(rf"(?<![^.]){_SPAN}(?![^.])")
_NUMBERS = re.compile(rf"{_SPAN}|\d+")
_INDEXED = re.compile(rf"([^\W\d_]|{DOT_OR_NOT}[\d.]*\d)$")
_LOOSE = re.compile(r"(?<![\s,;])[^\S\t]+(?=\.[\w*])|(?<=\w\.) +(?=[\d*])")
"""Spaces inside a name."""
_UP_TO = re.compile(r"(?<=\d)(?: ?(?:[-~\u2010-\u2015\u2212\u2026]|\.{2,3}) ?| to | through )(?=\d)")
_PROSE = re.compile(r"^[-*\u2022] +(?=\w)|(?:^|\s)#.*|\s(?:and|&|\+)(?=\s)")
"""A bullet, a comment, or a word between names."""
_DEEPEST = 8


def ambiguous(text: str, ways: str) -> QuantError:
    return QuantError(f"'{cut(text, 80)}' can be read in two ways. Write {cut(ways, 200)}.".replace(DOT_OR_NOT, "."))


def _numbers(span: re.Match[str]) -> list[str]:
    first, last = int(span[1]), int(span[2])
    if not 0 <= last - first < MOST_NAMES:
        raise QuantError(f"'{span[0]}' is not a range of blocks. Write the lower number first, as in 0-3.")
    return [str(number) for number in range(first, last + 1)]


def _written_out(item: str, depth: int = 0) -> Iterator[str]:
    """Expand forms such as `blocks.[0,1].attn`, `blocks.{0..3}`, `blocks.0-3`, `blocks[0]` and `(img|txt)_mlp`."""
    if depth > _DEEPEST:
        raise QuantError(f"'{cut(item, 80)}' has too many brackets or ranges. Write its names out, one per line.")
    if group := _GROUP.search(item):
        before, inside, after = item[: group.start()], group[1].strip(), item[group.end() :]
        options = [option for option in re.split(f"[{_BETWEEN}]+", inside) if option]
        if not options:
            raise QuantError(f"'{cut(item, 80)}' has nothing between its brackets. Write numbers there, as in [0,1].")
        if _INDEXED.search(before) and all(map(_NUMBERS.fullmatch, options)):
            before += DOT_OR_NOT if before[-1].isalpha() else "."
        elif before and group[0].startswith("[") and len(inside) > 1 and inside.isdigit():
            raise ambiguous(item, f"{before}{inside}{after} for one, or {before}[{','.join(inside)}]{after} for each")
        for option in options:
            for each in _numbers(span) if (span := re.fullmatch(_SPAN, option)) else [option]:
                yield from _written_out(before + each + after, depth + 1)
    elif span := _RANGE.search(item):
        for number in _numbers(span):
            yield from _written_out(item[: span.start()] + number + item[span.end() :], depth + 1)
    else:
        yield re.sub(r"[\[\]{}()]", "", item).strip(".")


def names_in(line: str, earlier: str) -> Iterator[str]:
    """Yield the line's names. A bare number continues the name before it, `earlier`, as in `blocks.0, 1, 2`."""
    line = _UP_TO.sub("-", _PROSE.sub(" ", re.sub(f"[{QUOTES}{DOT_OR_NOT}]", "", line)))
    if not line.startswith("."):  # In a list of endings, each starts with a dot.
        line = _LOOSE.sub("", line)
    if (whole := re.fullmatch(r"\s*[\[{(](.*)[\]})],?\s*", line)) and not re.match(r"[^\[{(]*[\]})]", whole[1]):
        line = whole[1]  # A list, as in JSON.
    for item in _ITEM.finditer(line):
        if not item[0].strip("[]{}()"):  # A lone bracket belongs to a list that spans several lines.
            continue
        if item[0].startswith("re:"):
            raise QuantError(f"'{cut(item[0], 80)}' follows a comma. Put a regular expression on its own line.")
        for name in _written_out(item[0]):
            if not name:
                raise QuantError(f"'{cut(item[0], 80)}' holds no name. Write a layer's name, or remove it.")
            (head, _, last), first = earlier.replace(DOT_OR_NOT, ".").rpartition("."), name.partition(".")[0]
            if first.isdigit() and earlier and not earlier[0].isdigit():
                if name == first and last.isdigit():
                    name = f"{head}.{name}"
                elif name == first:
                    raise ambiguous(f"{earlier}, {name}", "the number with its whole name, as in double_blocks.0")
                elif last.isdigit() and item.start():
                    rest = name.removeprefix(first)
                    raise ambiguous(f"{earlier}, {name}", f"{head}.[{last},{first}]{rest}, or {earlier}, {head}.{name}")
            earlier = name
            yield name
