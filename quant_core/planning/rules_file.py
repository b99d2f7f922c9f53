"""Parses a rules file, which has one rule per line: `METHOD [OPTION=VALUE ...]: TARGETS [except NAMES]`."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import charset_normalizer

from ..errors import QuantError
from ..registry import method_options
from .names import Names
from .plan import KEEP, Rule
from .typed import QUOTES

_LARGEST, _MOST_RULES = 1 << 20, 2000
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_TYPED = str.maketrans({"\ufeff": None, "\u200b": None, "\x1a": None, "\0": None, "\uff1a": ":"})
"""Invisible characters are dropped, and a full-width colon is a colon."""
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def method_name(text: str) -> str:
    return text.strip().strip(QUOTES).lower().replace("-", "_")


def parse_options(method: str, items: Iterable[str]) -> dict[str, Any]:
    """`NAME=VALUE` items, each in the type of its option's default."""
    defaults = {} if method == KEEP else {option.name: option.default for option in method_options(method)}
    options: dict[str, Any] = {}
    for item in items:
        name, equals, text = (part.strip().strip(QUOTES) for part in item.partition("="))
        name = method_name(name)
        if not equals or name not in defaults:
            known = f"Its options, written as NAME=VALUE, are: {', '.join(defaults)}." if defaults else "It has none."
            raise QuantError(f"'{item}' is not an option of {method}. {known}")
        kind = type(defaults[name])
        try:
            options[name] = _BOOLEANS[text.lower()] if kind is bool else kind(text) if kind in (int, float) else text
        except (KeyError, ValueError):
            raise QuantError(f"The option {name} takes a value like {defaults[name]}, not '{text}'.") from None
    return options


def _rule(line: str, origin: str) -> Rule:
    head, colon, tail = line.partition(":")
    words = re.sub(" ?= ?", "=", " ".join(head.replace(",", " ").split())).split()
    if not colon or not words:
        raise QuantError("A rule is a method, a colon and layer names, such as 'keep: final_layer, img_in'.")
    method = method_name(words[0])
    targets, *excludes = re.split(r"(?:^|\s)except\s", tail, maxsplit=1, flags=re.IGNORECASE)
    options = parse_options(method, words[1:])
    rule = Rule(method, options, Names.parse(targets), Names.parse("".join(excludes)), origin=origin)
    rule.backend()
    return rule


def parse_rules(text: str) -> list[Rule]:
    rules: list[Rule] = []
    for number, line in enumerate(text.translate(_TYPED).splitlines(), 1):
        if line := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                if len(rules) == _MOST_RULES:
                    raise QuantError(
                        f"the limit is {_MOST_RULES} rules. Put the layer names that share a method on one line."
                    )
                rules.append(_rule(line, f"line {number} of the rules"))
            except QuantError as error:
                raise QuantError(f"line {number}: {error}") from error
    return rules


def read_rules(path: Path) -> list[Rule]:
    try:
        with path.open("rb") as file:  # A pipe has no size.
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise QuantError(f"it is too large: a file of rules has at most {_LARGEST >> 20} MiB. Choose another.")
        text = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=_ENCODINGS).best()
        if text is None:
            raise QuantError("it is not text. Save it as UTF-8.")
        return parse_rules(str(text))
    except OSError as error:
        raise QuantError(f"The rules file {path} cannot be read: {error.strerror}. Check its name.") from error
    except QuantError as error:
        raise QuantError(f"{path.name}, {error}") from error
