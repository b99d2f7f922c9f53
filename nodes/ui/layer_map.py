"""Arranges a model's layers for the report's map: a column for each block and a row for each kind of layer.

Each layer, row and column comes with the text that selects it in a rule, for the map's Copy buttons.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from quant_core.planning import Names
from quant_core.planning.names import dotted_runs

# A UNet numbers its transformer blocks inside its stages; all those numbers together name the block.
_IN_BLOCK = re.compile(r"(.+?)\.(\d+(?:(?:\.\d+)?\.transformer_blocks\.\d+)?)\.(.+)")
_PLAIN = re.compile(r"[\w.*-]+")


class _Selector:
    """Finds the text for `target_modules` that selects exactly a given set of layers."""

    def __init__(self, names: Sequence[str]) -> None:
        self._holding: dict[str, list[str]] = {}
        for name in names:
            for run in dotted_runs(name):
                self._holding.setdefault(run, []).append(name)

    def __call__(self, plain: str, regular: str, wanted: Collection[str]) -> str:
        """`plain`, or else the regular expression if `plain` matches more: `blocks.0` matches `refiner.blocks.0`."""
        parsed = Names.parse(plain) if _PLAIN.fullmatch(plain) else Names()
        for pattern in parsed.patterns:
            if "*" not in pattern.text.replace(".*.", "", 1):
                tried = min((self._holding.get(run, []) for run in pattern.text.split(".*.")), key=len)
                if set(filter(parsed.matches, tried)) == set(wanted):
                    return plain
        return f"re:{regular}"


def _grid(stack: str, cells: dict[tuple[str, str], int], names: Sequence[str], select: _Selector) -> dict[str, Any]:
    """`cells` gives the index in `names` of each block's layer of each kind."""
    blocks: dict[str, list[str]] = {}
    kinds: dict[str, list[str]] = {}
    for (block, kind), index in cells.items():
        blocks.setdefault(block, []).append(names[index])
        kinds.setdefault(kind, []).append(names[index])
    start = re.escape(f"{stack}.")
    any_block = r"\d+" if all(map(str.isdigit, blocks)) else f"(?:{'|'.join(map(re.escape, blocks))})"

    def block_rule(block: str) -> str:
        own = "|".join(re.escape(kind) for kind in kinds if (block, kind) in cells)
        return select(f"{stack}.{block}", rf"{start}{re.escape(block)}\.(?:{own})", blocks[block])

    def kind_rule(kind: str) -> str:
        return select(f"{stack}.*.{kind}", rf"{start}{any_block}\.{re.escape(kind)}", kinds[kind])

    return {
        "name": stack,
        "blocks": [{"name": block, "rule": block_rule(block)} for block in blocks],
        "kinds": [
            {"name": kind, "rule": kind_rule(kind), "layers": [cells.get((block, kind)) for block in blocks]}
            for kind in kinds
        ],
    }


def layer_rules(names: Sequence[str]) -> list[str]:
    """For each layer, the text that selects it alone."""
    select = _Selector(names)
    return [select(name, re.escape(name), [name]) for name in names]


def layer_map(names: Sequence[str]) -> dict[str, Any]:
    """Return a grid for each stack of numbered blocks, and a list of all other layers, as indices into `names`."""
    stacks: dict[str, dict[tuple[str, str], int]] = {}
    others, select = [], _Selector(names)
    for index, name in enumerate(names):
        if match := _IN_BLOCK.fullmatch(name):
            stacks.setdefault(match[1], {})[match[2], match[3]] = index
        else:
            others.append(index)
    return {"grids": [_grid(stack, cells, names, select) for stack, cells in stacks.items()], "others": others}
