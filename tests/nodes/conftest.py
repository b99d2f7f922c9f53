import shutil

import families
import host
import pytest

host.load_pack()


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
