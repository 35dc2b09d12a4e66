"""Fixtures shared by the Python tests: the built programs, the published files, devices and running servers."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from scripted import ScriptedServer
from watching import wait_until

ROOT = Path(__file__).resolve().parents[2]
START_TIMEOUT_S = 180
REQUEST_TIMEOUT_S = 600

# The servers are on loopback, which a proxy could not reach.
for variable in ("no_proxy", "NO_PROXY"):
    os.environ[variable] = "127.0.0.1," + os.environ.get(variable, "")
# A key of the user's own would lock the tests out of their servers.
os.environ.pop("SLUICE_API_KEY", None)
# A mistyped folder is also a hub name. Only tests that start a hub of their own may look one up.
os.environ["HF_HUB_OFFLINE"] = "1"


class ServerExitedError(Exception):
    """The server stopped before it was ready. The message is its log."""


class Server:
    """A `sluice serve` process on a free loopback port. Entering waits until it is healthy, and leaving stops it."""

    def __init__(self, command, log_path):
        self.log_path = log_path
        self.url = None
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def __enter__(self):
        try:
            self._wait_until_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, text, times=1):
        """The log is written in the background, so a line may come after the answer that it concerns."""
        wait_until(lambda: self.log.count(text) >= times, f"the log does not say '{text}'", 30)
        assert self.log.count(text) == times, self.log

    def post(self, path, body):
        """Sends JSON and returns the JSON answer. Any status but 200 fails the test."""
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=REQUEST_TIMEOUT_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            pytest.fail(f"{path} answered {error.code}: {error.read().decode(errors='replace')}\n{self.log}")

    def metric(self, name):
        with urllib.request.urlopen(self.url + "/metrics") as page:
            return float(re.search(rf"^{name}.* (\S+)$", page.read().decode(), re.MULTILINE)[1])

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            pytest.fail(f"the server ignored SIGTERM:\n{self.log}")

    def _wait_until_healthy(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise ServerExitedError(self.log)
            # /health turns before the start is logged, and asking it early would put a 503 among the later lines.
            if found := re.search(r"ready: .*try: curl (https?://[^/]+)/", self.log, re.S):
                self.url = found[1]
                if not self.url.startswith("http://127.0.0.1"):
                    return  # only the test knows how to connect
                with urllib.request.urlopen(self.url + "/health", timeout=REQUEST_TIMEOUT_S):
                    return
            time.sleep(0.05)
        pytest.fail(f"the server was not healthy after {START_TIMEOUT_S} s:\n{self.log}")


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("SLUICE_BIN_DIR", ROOT / "build/bin")).resolve()


@pytest.fixture(scope="session")
def sluice(bin_dir):
    return bin_dir / "sluice"


@pytest.fixture(scope="session")
def peer():
    """`peer(name)` is the path of another project's program, from the set-up's or the system's."""

    def find(name):
        folders = os.pathsep.join([str(ROOT / ".deps/peers/bin"), os.environ["PATH"]])
        return shutil.which(name, path=folders) or pytest.skip(f"{name} is not installed")

    return find


@pytest.fixture(scope="session")
def real_dir():
    """The folder of MiniMax's published configs, templates and tokenizer."""
    folder = Path(os.environ.get("SLUICE_REAL_DIR", ROOT / "../shared/real")).resolve()
    if not folder.is_dir():
        pytest.skip("MiniMax's published files are not in SLUICE_REAL_DIR")
    return folder


@pytest.fixture(scope="session")
def synth(sluice, tmp_path_factory):
    """`synth(*flags)` writes a new random checkpoint and returns its folder."""

    def write(*flags):
        folder = tmp_path_factory.mktemp("checkpoint") / "model"
        result = subprocess.run([sluice, "synth", folder, *map(str, flags)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return folder

    return write


@pytest.fixture(scope="session")
def light_model(synth):
    """For tests that read many tokens and do not mind what the model is. Attention is nearly all of their cost."""
    folder = synth("--layers", 2, "--hidden", 128, "--kv-heads", 1)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["sparse_attention_config"]["sparse_topk_blocks"] = 3
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def serve(sluice, tmp_path_factory):
    """`with serve(folder, *flags) as server:` runs a Server."""

    def start(*arguments):
        command = [sluice, "serve", *map(str, arguments), "--port", "0"]
        if "--threads" not in arguments and "SLUICE_TEST_THREADS" in os.environ:
            command += ["--threads", os.environ["SLUICE_TEST_THREADS"]]
        return Server(command, tmp_path_factory.mktemp("server") / "log")

    return start


@pytest.fixture
def stall(bin_dir, tmp_path, monkeypatch):
    """A link to make, to the start of the paths that are to hang."""
    monkeypatch.setenv("LD_PRELOAD", str(bin_dir / "libstalled_disk.so"))
    monkeypatch.setenv("STALLED_DISK", str(tmp_path / "stall"))
    return tmp_path / "stall"


GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("vulkan", marks=pytest.mark.vulkan)]


@pytest.fixture(scope="session", params=["cpu", *GPUS])
def device(request, serve):
    """The value for --device. Only a missing GPU or back end skips; any other failure to start is an error."""
    if request.param != "cpu":
        try:
            with serve("synthetic:tiny", "--device", request.param, "--max-model-len", 1024):
                pass
        except ServerExitedError as error:
            cause = re.search("no (CUDA|Vulkan) device.*", str(error))
            if not cause or "SLUICE_TEST_NEEDS_GPU" in os.environ:
                raise
            pytest.skip(cause[0])
    return request.param


@pytest.fixture
def scripted(bin_dir, tmp_path_factory):
    """`scripted(**settings)` starts a ScriptedServer, which runs until the test ends."""
    with contextlib.ExitStack() as running:
        yield lambda **settings: running.enter_context(
            ScriptedServer(bin_dir, tmp_path_factory.mktemp("scripted"), **settings)
        )


@pytest.fixture(params=["own", "MiniMax-M3", "MiniMax-M3.1-Flash"])
def scripted_with_template(request, scripted):
    """A ScriptedServer with a roomy window, once for each chat template."""
    if request.param == "own":
        return scripted(window=65536)
    source = request.getfixturevalue("real_dir") / request.param / "chat_template.jinja"
    return scripted(window=65536, chat_template=source.read_text())
