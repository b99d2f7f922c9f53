"""Damage reference checkpoints at random. A reader may refuse or accept one, but never crash or hang.

Set QUANT_CORE_FUZZ to a number of rounds for each reference, for a longer run.
"""

import json
import os
import random
import shutil
import statistics

import pytest
import torch
from safetensors.torch import save_file
from toy import FORMATS

from quant_core import QuantError
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.checkpoints.state import flatten, unflatten
from quant_core.kernels import linear
from quant_core.layouts.bank import expert
from quant_core.sources import open_source
from quant_core.tensor import is_packed, unwrap, wrap

ROUNDS = int(os.environ.get("QUANT_CORE_FUZZ", "12"))
VALUES = [
    None,
    True,
    0,
    -1,
    3,
    16,
    1 << 40,
    0.5,
    float("nan"),
    "",
    "re:(",
    "x",
    [],
    [0],
    [1, 1],
    [96, -1],
    {},
    {"_data": 1},
]
DTYPES = [
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
    torch.float16,
    torch.float64,
]


def mutated_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutated_json(value[key], rng)
    return value


def mutated_tensor(key, tensor, rng):
    if key.endswith(("comfy_quant", "__nf4", "__fp4")) and rng.random() < 0.8:
        text = json.dumps(mutated_json(json.loads(bytes(tensor.tolist())), rng))
        return torch.tensor(list(text.encode()), dtype=torch.uint8)
    if tensor.dtype == torch.int64 and rng.random() < 0.8:
        return tensor.index_fill(0, torch.tensor(rng.randrange(len(tensor))), rng.choice([0, -1, 1, 17, 64, 1 << 40]))
    flat = tensor.flatten()
    changes = [
        lambda: flat,
        lambda: flat[: rng.choice([0, 1, len(flat) // 2])],
        lambda: tensor[None],
        lambda: torch.atleast_2d(tensor).t(),
        lambda: torch.atleast_2d(tensor)[:, :1],
        lambda: torch.atleast_2d(tensor)[:1],
        lambda: torch.cat([torch.atleast_1d(tensor)] * 2),
        lambda: tensor.float().to(rng.choice(DTYPES)),
    ]
    return rng.choice(changes)()


def damage(folder, target, rng):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("expected.*"))
    files = sorted(target.iterdir())
    path = rng.choice(files)
    if path.suffix == ".json":
        path.write_text(json.dumps(mutated_json(json.loads(path.read_text()), rng)))
    elif path.suffix != ".safetensors" or rng.random() < 0.15:
        data = bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(500)] = rng.choice([0, 1, 255, rng.randrange(256)])
        path.write_bytes(data)
    else:
        shutil.copy(path, target.with_suffix(".sft"))
        source = open_source(target.with_suffix(".sft"))
        tensors, metadata = source.tensors, source.metadata
        described = [key for key, text in metadata.items() if len(text) > 30 and text[0] == "{"]
        if described and rng.random() < 0.6:
            key = rng.choice(sorted(described))
            metadata[key] = json.dumps(mutated_json(json.loads(metadata[key]), rng))
        else:
            key = rng.choice(sorted(tensors))
            tensors[key] = mutated_tensor(key, tensors[key], rng)
        save_file({key: value.contiguous().clone() for key, value in tensors.items()}, path, metadata)
    return path if path.suffix == ".pth" else target


def use(path):
    """How many weights were read and used."""
    used = 0
    for options in ({"headers_only": True}, {}, {"fast": True}):
        try:
            tensors = open_checkpoint(path, **options).tensors
        except QuantError as refusal:
            assert path.name in str(refusal)
            continue
        if "headers_only" not in options:
            weights = {key: value for key, value in tensors.items() if is_packed(value)}
            for key, weight in unflatten(*flatten(weights)).items():
                assert weight.dequantize().shape == weights[key].shape
                if weight.ndim == 3:  # One more axis makes a valid bank of experts.
                    weight = wrap(expert(unwrap(weight), 0))
                assert linear(torch.ones(2, weight.shape[1]), weight).shape == (2, weight.shape[0])
                used += 1
    return used


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_damaged_reference_is_refused_or_usable(folder, tmp_path):
    assert use(folder) >= 4  # Two layers, with and without the move to a fast layout.
    for seed in range(ROUNDS):
        target = tmp_path / f"round {seed}"
        use(damage(folder, target, random.Random(f"{folder.name} {seed}")))


def test_the_damage_leads_to_both_outcomes(tmp_path):
    folders = FORMATS[::4]
    targets = (damage(f, tmp_path / f"{f.name} {n}", random.Random(f"{f.name} {n}")) for f in folders for n in range(6))
    assert 0.1 < statistics.fmean(use(target) > 0 for target in targets) < 0.9
