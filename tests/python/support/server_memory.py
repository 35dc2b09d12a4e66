"""Sends requests to a server, and measures what they do to its memory."""

import json
import urllib.error
import urllib.request
from pathlib import Path

from watching import status_field

MIB = 1 << 20


def send(server, path, body, key=None):
    """The status and the JSON of the answer."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def resident(server, field):
    return status_field(server, field) * 1024


def growth(server, *requests):
    """What send() gives for each, and how far the server's memory rose while it answered."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = resident(server, "VmRSS")
    answers = [send(server, path, body) for path, body in requests]
    return answers, resident(server, "VmHWM") - before
