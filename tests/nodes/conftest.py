import functools
import shutil
from pathlib import Path
from unittest import mock

import families
import host
import pytest
from transformers import PreTrainedTokenizerBase

host.load_pack()


@pytest.fixture(autouse=True, scope="session")
def shared_tokenizers():
    """Read each of ComfyUI's own tokenizers once. They take longer to load than a small text encoder does."""
    load = PreTrainedTokenizerBase.from_pretrained.__func__
    cached, own = functools.cache(load), Path(host.stock.__file__).resolve().parent

    def from_pretrained(cls, path, *args, **kwargs):
        is_own = not args and not kwargs and Path(path).is_relative_to(own)
        return cached(cls, path) if is_own else load(cls, path, *args, **kwargs)

    with mock.patch.object(PreTrainedTokenizerBase, "from_pretrained", classmethod(from_pretrained)):
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path):
    host.use_folder(tmp_path)
    yield tmp_path
    host.management.interrupt_current_processing(False)
    host.management.unload_all_models()
    shutil.rmtree(host.folder_paths.get_temp_directory(), ignore_errors=True)


@pytest.fixture
def flux(folder):
    """A tiny Flux from the stock loader."""
    return host.load_stock(families.write(families.flux(), folder / "diffusion_models" / "flux.safetensors", by="me"))


@pytest.fixture
def kept(folder):
    """The cache's folder."""
    return folder / "kept"
