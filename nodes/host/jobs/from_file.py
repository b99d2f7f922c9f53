"""Quantize a model straight from its file, and keep the result for the next start."""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.model_management
import folder_paths

from quant_core.checkpoints.cache import Cache, fingerprint, key_for
from quant_core.errors import QuantError
from quant_core.pipeline.report import Report
from quant_core.planning import Recipe, Rule
from quant_core.sources.folders import files_of

from ..describe import describe
from ..files.loading import load_lazily, load_model_at
from ..files.model_files import model_path
from ..files.saving import write_model
from ..runtime.tree import Original, Tree
from .quantize import quantize

_FOLDER = "quant_core_cache"
_PACK = Path(__file__).resolve().parents[3]
_LIBRARIES = ("torch", "comfy-kitchen", "bitsandbytes", "torchao")


def cache_folder() -> Path:
    """extra_model_paths.yaml may name another."""
    if _FOLDER in folder_paths.folder_names_and_paths:
        return Path(folder_paths.get_folder_paths(_FOLDER)[0])
    return Path(folder_paths.models_dir) / _FOLDER


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _rule(rule: Rule) -> list[object]:
    config = getattr(rule.backend(), "config", None)
    options = dataclasses.asdict(config) if dataclasses.is_dataclass(config) else rule.options  # type: ignore[arg-type]
    return [
        rule.method,
        options,
        *([p.regex.pattern for p in names.patterns] for names in (rule.targets, rule.excludes)),
    ]


def _key(path: Path, recipe: Recipe, on_cpu: bool) -> str:
    """All that the packed bytes depend on. The device and ComfyUI's flags decide the model's dtype."""
    code = [
        file.read_bytes().hex() for part in ("quant_core", "nodes") for file in sorted((_PACK / part).rglob("*.py"))
    ]
    flags = {
        name: value for name, value in vars(comfy.cli_args.args).items() if name.endswith(("_unet", "_fp32", "_fp16"))
    }
    return key_for(
        {
            "source": [fingerprint(file) for file in files_of(path)],
            "recipe": [[_rule(rule) for rule in (recipe.main, *recipe.rules)], recipe.protect, on_cpu],
            "software": [key_for(code), *map(_version, _LIBRARIES)],
            "machine": [comfy.model_management.get_torch_device().type, comfy.model_management.unet_dtype(), flags],
        }
    )


def _notes(patcher: Any, report: Report) -> dict[str, Any]:
    """What the report says that the saved file does not."""
    plain = describe(patcher)
    return {
        "outcomes": {row.name: {"error": row.error, "note": row.note} for row in report.rows},
        "size_before": report.size_before,
        "facts": [fact for fact in report.facts if fact not in plain.facts],
        "warnings": [warning for warning in report.warnings if warning not in plain.warnings],
    }


def _from_entry(path: Path, notes: dict[str, Any]) -> tuple[Any, Report]:
    patcher, report = load_model_at(path)
    report.amend(notes["outcomes"])
    report.size_before = notes["size_before"]
    report.facts = [*notes["facts"], *report.facts, "Cache: loaded from the disk cache."]
    report.warnings += notes["warnings"]
    return patcher, report


def _writer(patcher: Any) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        if not write_model(patcher, Tree(Original.of(patcher)).model, [path]).builds:
            raise QuantError("ComfyUI would not build this same model from a saved file.")

    return write


def load_and_quantize(
    name: str, recipe: Recipe, on_cpu: bool, cache: Cache | None, calibration: Any = None
) -> tuple[Any, Report]:
    path = model_path("diffusion_models", name)
    key = key_for([_key(path, recipe, on_cpu), calibration and calibration.digest()]) if cache else ""
    if cache and (entry := cache.find(key)):
        try:
            return _from_entry(*entry)
        except QuantError:
            cache.discard(key)
    source, facts = load_lazily(path)
    patcher, report = quantize(source, recipe, on_cpu, calibration)
    report.facts += facts
    if cache:
        try:
            cache.add(key, report.size, _writer(patcher), _notes(patcher, report))
            report.facts.append("Cache: saved for the next start.")
        except QuantError as error:
            report.warnings.append(f"the model was not cached. {error}")
    return patcher, report
