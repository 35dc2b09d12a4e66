"""A server in surroundings that are against it."""

import base64
import contextlib
import fcntl
import http.client
import json
import os
import pty
import re
import resource
import shutil
import signal
import socket
import subprocess
import termios

import pytest

from conftest import ROOT, Server
from ranks import RankedServer, layout
from watching import address_of, descriptors, listening_port, wait_until

POCKET = ROOT / "models/pocket"
CHAT = "/v1/chat/completions"
SUM = {"messages": [{"role": "user", "content": "What is 47 + 38?"}], "seed": 0}
SMALL = ["--max-model-len", 1024, "--max-num-seqs", 2, "--device", "cpu", "--threads", 1]


def started(sluice, tmp_path, script, *flags):
    """A server whose shell runs `script`, in which "$@" is the command."""
    command = [sluice, "serve", *SMALL, "--port", 0, *flags]
    return Server(["sh", "-c", script, "sh", *map(str, command)], tmp_path / "log")


def ask(connection, request=SUM, headers=()):
    connection.request("POST", CHAT, json.dumps(request), dict(headers))
    response = connection.getresponse()
    body = json.load(response)
    assert response.status == 200, body
    return body["choices"][0]["message"]["content"]


def get(connection, path):
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@contextlib.contextmanager
def crowd(server, count):
    with contextlib.ExitStack() as clients:
        yield [clients.enter_context(socket.create_connection(address_of(server), timeout=30)) for _ in range(count)]


def test_connections_leave_descriptors_for_the_servers_own_files(sluice, tmp_path):
    document = {"messages": [{"role": "user", "content": "It rained. " * 60 + "The code word is otter."}]}
    server = started(sluice, tmp_path, 'ulimit -n 64; exec "$@"', "--cache-dir", tmp_path / "cache")
    with server, contextlib.closing(http.client.HTTPConnection(*address_of(server), timeout=30)) as early:
        assert "warning: the limit of 64 open files allows only 16 connections" in server.log
        assert get(early, "/v1/models")[0] == 200
        with crowd(server, 100) as clients:
            assert clients[80].recv(1) == b""
            assert server.post(CHAT, SUM)["choices"][0]["message"]["content"] == "47 + 38 = 85"
            assert ask(early, document) == "The code word is otter."
            saved = re.compile(r"^sluice:cache_pages_to_disk_total.* [1-9]\S*$", re.MULTILINE)
            wait_until(lambda: saved.search(get(early, "/metrics")[1]), "no page reaches the disk", 30)


def test_it_outlives_having_no_descriptor_left(serve):
    with serve(*SMALL) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (descriptors(server) + 4,) * 2)
        with contextlib.closing(http.client.HTTPConnection(*address_of(server), timeout=30)) as early:
            early.connect()
            with crowd(server, 20):
                wait_until(
                    lambda: "cannot accept connections: Too many open files" in server.log, "nothing is logged", 30
                )
                assert ask(early) == "47 + 38 = 85"
        assert server.post(CHAT, SUM)["choices"][0]["message"]["content"] == "47 + 38 = 85"


@contextlib.contextmanager
def unwatched(*command, stderr):
    """The process of a server whose log cannot be read, and a connection to it once it is ready."""
    with subprocess.Popen([*map(str, command)], stderr=stderr) as process:
        try:
            if process.stderr:
                process.stderr.close()
            wait_until(lambda: listening_port(process), "it does not listen", 30)
            port = listening_port(process)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
                wait_until(lambda: get(client, "/health")[0] == 200, "it is not ready", 30)
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full", ""], ids=["closed", "full", "unread"])
def test_it_serves_without_a_log(sluice, redirection):
    flags = [*SMALL, "--port", 0, "--trust-remote-code"]  # which is noted in the log before all else
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sluice, "serve", *flags]
    with unwatched(*command, stderr=subprocess.PIPE) as (process, client):
        assert [ask(client), ask(client)] == ["47 + 38 = 85"] * 2
        # Anything else in the place of standard error would have the log written into it.
        assert re.fullmatch(r"/dev/\w+|pipe:.*", os.readlink(f"/proc/{process.pid}/fd/2"))
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_starts_serves_and_stops_while_its_terminal_is_paused(sluice, ranks):
    keyboard, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)  # as Ctrl-S does
    flags = [*SMALL, "--port", 0, "--trust-remote-code", *layout(pipeline=ranks)]
    with unwatched(sluice, "serve", *flags, stderr=terminal) as (process, client):
        assert ask(client) == "47 + 38 = 85"
        process.terminate()
        assert process.wait(30) == 0
    os.close(keyboard)
    os.close(terminal)


def test_a_reader_that_comes_back_gets_the_newest_lines_and_a_count_of_the_rest(sluice):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    with open(reading) as log, unwatched(sluice, "serve", *SMALL, "--port", 0, stderr=writing) as (process, client):
        os.close(writing)
        for _ in range(4500):
            assert get(client, "/")[0] == 200
        process.terminate()
        text = log.read()
    dropped = sum(map(int, re.findall(r"warning: (\d+) lines were dropped", text)))
    assert 0 < 4500 - text.count("GET / 200") <= dropped < 4500 - 4000
    assert " stopping" in text


def test_a_higher_log_level_leaves_only_the_warnings(sluice, tmp_path):
    flags = [*SMALL, "--port", 0, "--trust-remote-code", "--log-level", "WARNING"]
    with (tmp_path / "log").open("w") as log, unwatched(sluice, "serve", *flags, stderr=log) as (process, _):
        process.terminate()
        assert process.wait(30) == 0
    assert {line.split()[2] for line in (tmp_path / "log").read_text().splitlines()} == {"warning:"}


def test_a_hangup_ends_no_rank(sluice, tmp_path):
    command = [sluice, "serve", *SMALL, "--port", 0, *layout(pipeline=2)]
    with RankedServer([*map(str, command)], tmp_path / "log") as server:
        assert len(server.ranks) == 2
        for rank in server.ranks:
            os.kill(rank, signal.SIGHUP)
        assert server.post(CHAT, SUM)["choices"][0]["message"]["content"] == "47 + 38 = 85"
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("flags", "warns"), [(["0.0.0.0"], True), (["0.0.0.0", "--api-key=a"], False), (["127.0.0.1"], False)]
)
def test_an_open_port_without_a_key_is_warned_of(sluice, tmp_path, flags, warns):
    command = [sluice, "serve", tmp_path / "absent", "--port", "0", "--host", *flags]
    log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert "listening on" in log
    assert ("warning: no key is set" in log) == warns


def test_it_needs_no_home_and_its_paths_may_have_spaces(sluice, tmp_path):
    odd = tmp_path / "my files, é $HOME"
    (odd / "bin").mkdir(parents=True)
    program = shutil.copy(sluice, odd / "bin")
    (odd / "lib").symlink_to(sluice.parent.parent / "lib")
    model = shutil.copytree(POCKET, odd / "a model")
    (odd / "my keys.txt").write_text("sesame\n")
    flags = [
        model,
        "--drafter",
        model / "dflash2",
        "--cache-dir",
        odd / "the cache",
        "--api-key-file",
        odd / "my keys.txt",
        "--draft-depth",
        2,
    ]
    picture = "data:image/png;base64," + base64.b64encode((POCKET / "picture.png").read_bytes()).decode()
    asked = {
        "model": "a model",
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}]}],
    }

    # Not even root can write there.
    script = 'cd /proc; export HOME=/proc TMPDIR=/proc XDG_CACHE_HOME=/proc; exec "$@"'
    server = started(program, tmp_path, script, *flags)
    with server, contextlib.closing(http.client.HTTPConnection(*address_of(server))) as client:
        assert ask(client, asked, {"x-api-key": "sesame"}) == "It is a blue triangle."
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert server.process.returncode == 0
    assert any((odd / "the cache").iterdir())
