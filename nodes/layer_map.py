"""Lay a model's layers out as grids of blocks against kinds, with the text that selects each part in a rule."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from quant_core.planning import Names

# A UNet numbers its transformer blocks inside its stages; all those numbers together name the block.
_IN_BLOCK = re.compile(r"(.+?)\.(\d+(?:(?:\.\d+)?\.transformer_blocks\.\d+)?)\.(.+)")
_PLAIN = re.compile(r"[\w.*-]+")


def _selector(plain: str, regular: str, wanted: Collection[str], names: Sequence[str]) -> str:
    """The plain form, unless it would also take other layers, as `blocks.0` takes `refiner.blocks.0`."""
    if _PLAIN.fullmatch(plain):
        parsed, piece = Names.parse(plain), max(plain.split("*"), key=len)
        if {name for name in names if piece in name and parsed.matches(name)} == set(wanted):
            return plain
    return f"re:{regular}"


def _grid(stack: str, cells: dict[tuple[str, str], int], names: Sequence[str]) -> dict[str, Any]:
    """`cells` gives the place in `names` of each block's layer of each kind."""
    blocks: dict[str, list[str]] = {}
    kinds: dict[str, list[str]] = {}
    for (block, kind), index in cells.items():
        blocks.setdefault(block, []).append(names[index])
        kinds.setdefault(kind, []).append(names[index])
    start = re.escape(f"{stack}.")
    any_block = r"\d+" if all(map(str.isdigit, blocks)) else f"(?:{'|'.join(map(re.escape, blocks))})"

    def block_rule(block: str) -> str:
        own = "|".join(re.escape(kind) for kind in kinds if (block, kind) in cells)
        return _selector(f"{stack}.{block}", rf"{start}{re.escape(block)}\.(?:{own})", blocks[block], names)

    def kind_rule(kind: str) -> str:
        return _selector(f"{stack}.*.{kind}", rf"{start}{any_block}\.{re.escape(kind)}", kinds[kind], names)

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
    return [_selector(name, re.escape(name), [name], names) for name in names]


def layer_map(names: Sequence[str]) -> dict[str, Any]:
    """A grid for each stack of numbered blocks, and the layers outside them. A layer is its place in `names`."""
    stacks: dict[str, dict[tuple[str, str], int]] = {}
    others = []
    for index, name in enumerate(names):
        if match := _IN_BLOCK.fullmatch(name):
            stacks.setdefault(match[1], {})[match[2], match[3]] = index
        else:
            others.append(index)
    return {"grids": [_grid(stack, cells, names) for stack, cells in stacks.items()], "others": others}
