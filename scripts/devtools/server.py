"""A real ComfyUI server on the loopback address, and the part of its HTTP API that runs workflows."""

import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import REPOSITORY, DevError
from .environment import Environment
from .links_and_locks import link_folder, remove

ADDRESS = "127.0.0.1"
START_TIMEOUT = 600
STOP_TIMEOUT = 15
PACKS = {"quant-core": REPOSITORY, "quant-core-demo": REPOSITORY / "scripts" / "demo_pack"}

# A workflow in the API's format, and the interface outputs of one that has run. Both are keyed by node id.
Workflow = dict[str, dict[str, Any]]
Outputs = dict[str, dict[str, list[Any]]]


@dataclass(frozen=True)
class Server:
    """A running ComfyUI server, with its base folder and its log."""

    url: str
    base: Path
    log: Path
    process: subprocess.Popen[bytes]

    def run(self, workflow: Workflow) -> Outputs:
        """Queue a workflow and wait for it. A refusal or a failing node raises with the server's own words."""
        prompt_id = self._request("/prompt", {"prompt": workflow})["prompt_id"]
        pause = 0.1
        while not (history := self._request(f"/history/{prompt_id}")):
            time.sleep(pause)
            # Answering takes time from the sampler that is being measured, so ask less and less often.
            pause = min(pause * 2, 1.0)
        for event, details in history[prompt_id]["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                reason = details.get("exception_message", "cancelled").strip()
                raise DevError(f"{details['node_type']} failed: {reason}\nThe server's log is {self.log}")
        return history[prompt_id]["outputs"]

    def path_of(self, file: dict[str, str]) -> Path:
        """Return the path of a file that a node reported."""
        return self.base / file["type"] / file["subfolder"] / file["filename"]

    def has_node(self, node_id: str) -> bool:
        return node_id in self._request(f"/object_info/{node_id}")

    def device(self) -> str:
        return self._request("/system_stats")["devices"][0]["name"]

    def failure(self, what: str) -> DevError:
        tail = "\n".join(self._logged().splitlines()[-15:])
        return DevError(f"{what} The end of its log, {self.log}:\n{tail}")

    def wait_until_ready(self) -> None:
        """Watch the log, not the port: until the server has bound it, the port could be another program's."""
        deadline = time.monotonic() + START_TIMEOUT
        while self.url not in self._logged():
            if self.process.poll() is not None:
                raise self.failure(f"ComfyUI stopped with status {self.process.returncode} while starting.")
            if time.monotonic() > deadline:
                raise self.failure(f"ComfyUI did not start in {START_TIMEOUT} s.")
            time.sleep(0.2)

    def _logged(self) -> str:
        coloured = self.log.read_text(encoding="utf-8", errors="replace")
        return re.sub(r"\x1b\[[0-9;]*m", "", coloured)

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        # The user's proxy cannot reach this machine's loopback address.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code != 400:
                raise self.failure(f"ComfyUI answered {path} with status {error.code}.") from error
            raise DevError(_describe_refusal(json.load(error))) from error
        except OSError as error:
            raise self.failure("ComfyUI stopped answering; it may have run out of memory.") from error


def _describe_refusal(answer: dict[str, Any]) -> str:
    lines = [f"ComfyUI refused the workflow: {answer['error']['message']}"]
    for node in answer["node_errors"].values():
        lines += [f"  {node['class_type']}: {error['message']}: {error['details']}" for error in node["errors"]]
    return "\n".join(lines)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_server(
    environment: Environment,
    base: Path,
    log: Path,
    *,
    cpu: bool,
    flags: Sequence[str] = (),
    packs: Mapping[str, Path] = PACKS,
) -> Iterator[Server]:
    """Run ComfyUI with this checkout as a node pack, and with all that it writes under `base`."""
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    for name, folder in packs.items():
        remove(base / "custom_nodes" / name)
        link_folder(base / "custom_nodes" / name, folder)
    port = _free_port()
    command: list[str | Path] = [environment.python, "-u", environment.host / "main.py", "--base-directory", base]
    command += ["--listen", ADDRESS, "--port", str(port), "--disable-api-nodes", "--disable-auto-launch"]
    # The database is the one file that --base-directory leaves in ComfyUI's own folder.
    command += ["--database-url", "sqlite:///:memory:"]
    command += [*(["--cpu"] if cpu else []), *flags]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=base, env=environment.variables(), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        server = Server(f"http://{ADDRESS}:{port}", base, log, process)
        server.wait_until_ready()
        yield server
    finally:
        process.terminate()
        try:
            process.wait(STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
