"""Watching a running server from outside."""

import contextlib
import os
import re
import socket
import subprocess
import time
from pathlib import Path


def address_of(server):
    return "127.0.0.1", int(server.url.rsplit(":", 1)[1])


def status_field(server, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def listening_port(process):
    held = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    rows = [line.split() for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]]
    return next((int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held), None)


def free_port():
    """For a program that cannot pick its own."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition, complaint="the condition never held", seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.01)
