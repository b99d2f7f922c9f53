"""Ten times the layers take at most twelve times the work. Work is counted in lines of the pack, not timed."""

import importlib
import sys

import host
import pytest


def lines_run(job):
    count, own = 0, tuple(str(host.ROOT / folder) for folder in ("quant_core", "nodes"))

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(own) else None)
    try:
        job()
    finally:
        sys.settrace(before)
    return count


@pytest.fixture
def many_layers(monkeypatch):
    monkeypatch.syspath_prepend(host.ROOT / "benchmarks")
    return importlib.import_module("many_layers")


@pytest.mark.ci
def test_no_job_is_quadratic(many_layers, folder):
    few, many = (many_layers.jobs(host.stock.NODE_CLASS_MAPPINGS, count, folder) for count in (40, 400))
    growth = {name: lines_run(many[name]) / lines_run(few[name]) for name in few}
    assert all(5 < factor < 12 for factor in growth.values()), growth
