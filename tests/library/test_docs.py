import re

import pytest
from toy import DATA

from quant_core import QUANT_METHODS

DOCS = DATA.parent.parent / "docs"


@pytest.mark.parametrize("page", ["library.md", "calibration.md"])
def test_the_librarys_examples_run(page, tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    examples, scope = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, scope)


def test_every_method_is_in_the_manual():
    text = (DOCS / "methods.md").read_text("utf-8")
    assert [name for name in QUANT_METHODS if f"`{name}`" not in text] == []
