"""Set-up, with real environments and the real pip, but only files made here."""

import io
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest
from devtools import DevError, host, links_and_locks
from devtools.environment import ensure_installed, ensure_venv, installation_steps, prepare, state_folder
from devtools.lint import check_types


def make_wheel(folder):
    with zipfile.ZipFile(folder / "sample-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample.py", "")
        wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("sample-1.0.dist-info/RECORD", "")


def test_set_up_recovers_from_each_interruption_and_then_skips_pip(tmp_path, capfd):
    venv = tmp_path / "venv"
    steps = [["--no-index", f"--find-links {tmp_path.as_uri()}", "sample"]]
    # Stopped before pip was in place.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (venv / "mine.txt").touch()
    python = ensure_venv(venv)
    assert (venv / "mine.txt").exists()

    # pip failed: the wheel is not there yet.
    with pytest.raises(DevError, match="again"):
        ensure_installed(venv, steps)

    # Killed between a package's metadata and its code.
    make_wheel(tmp_path)
    metadata = next(venv.rglob("site-packages")) / "sample-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
    ensure_venv(venv)
    ensure_installed(venv, steps)
    subprocess.run([python, "-c", "import sample"], check=True)

    capfd.readouterr()
    ensure_venv(venv)
    ensure_installed(venv, steps)
    assert capfd.readouterr().out == ""

    with pytest.raises(DevError):
        ensure_installed(venv, [[*steps[0], "sample==2.0"]])


def test_requirements_keep_torch_pinned_and_leave_out_the_templates(real_host):
    first, second = installation_steps(real_host)
    assert "torch==2.14.1" in first and "torch==2.14.1" in second
    names = " ".join(second)
    assert "comfyui-frontend-package" in names and "bitsandbytes" in names and "pytest" in names
    assert "workflow-templates" not in names


def test_a_wrong_comfyui_root_fails_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_CORE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COMFYUI_ROOT", str(tmp_path))
    assert state_folder() == tmp_path / "home"
    with pytest.raises(DevError, match="checkout"):
        prepare()
    assert not state_folder().exists()


def test_only_the_hosts_plain_files_are_unpacked(tmp_path):
    inside = ["comfy/ops.py", "main.py", "requirements.txt"]
    with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as tar:
        for name in [*inside, "../outside.txt"]:
            tar.addfile(tarfile.TarInfo(f"top/vendor/ComfyUI/{name}"), io.BytesIO())
        tar.addfile(tarfile.TarInfo("top/setup.py"), io.BytesIO())
        link = tarfile.TarInfo("top/vendor/ComfyUI/link")
        link.type, link.linkname = tarfile.SYMTYPE, "main.py"
        tar.addfile(link)

    host.unpack_host(tmp_path / "source.tar.gz", tmp_path / "out" / "host")

    written = sorted(path for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert written == [tmp_path / "out" / "host" / name for name in inside]


@pytest.mark.parametrize("symbolic_links", [True, False])
def test_removing_links_spares_their_targets(tmp_path, monkeypatch, symbolic_links):
    def refuse(*_, **__):
        raise OSError("a required privilege is not held")

    if not symbolic_links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    checkout, base = tmp_path / "checkout", tmp_path / "base"
    checkout.mkdir()
    base.mkdir()
    (checkout / "work.py").write_text("precious")
    for name in ("one", "two"):
        links_and_locks.link_folder(base / name, checkout)
    links_and_locks.link_file(base / "file", checkout / "work.py")
    assert (base / "one" / "work.py").read_text() == (base / "file").read_text() == "precious"

    links_and_locks.remove(base / "one")
    links_and_locks.remove(base)
    links_and_locks.remove(base)

    assert not base.exists()
    assert (checkout / "work.py").read_text() == "precious"


def test_a_second_run_waits_for_the_lock(tmp_path):
    entered = threading.Event()

    def second_run():
        with links_and_locks.exclusive(tmp_path / "lock"):
            entered.set()

    with links_and_locks.exclusive(tmp_path / "lock"):
        threading.Thread(target=second_run, daemon=True).start()
        assert not entered.wait(0.5)
    assert entered.wait(10)


def test_mypy_follows_the_packs_imports_in_a_folder_of_any_name(tmp_path, capsys):
    checkout = tmp_path / "quant-core 0.1"
    for name, text in {
        "pyproject.toml": "[tool.mypy]\nignore_missing_imports = true\n",
        "__init__.py": "from .nodes import size\n\nword: str = size\n",
        "nodes/__init__.py": "import quant_core\n\nsize = quant_core.size\nword: str = size\n",
        "quant_core/__init__.py": "size = 1\n",
    }.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)

    assert check_types(Path(sys.executable), checkout) == 1

    places = {line.split(": ")[0].replace("\\", "/") for line in capsys.readouterr().out.splitlines()[:-1]}
    assert places == {"__init__.py:3", "nodes/__init__.py:4"}
