"""A server under mixed traffic, with drafts and offloaded experts.

The traffic comes in rounds. Memory and threads grow in the first, as buffers are touched, pools fill and a GPU records
its graphs. A leak would go on, so the test ends with the first stretch that adds nothing, after the fewest rounds that
SLUICE_SOAK_ROUNDS asks for. A stretch is a quarter of those, so a longer soak shows a slower leak.
"""

import json
import os
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from conftest import ROOT
from eval_mock import checks_of
from short_memory import OFFLOADED_MODEL, offloading_flags
from watching import address_of, descriptors, status_field, wait_until

CHAT = "/v1/chat/completions"
SUM = {"messages": [{"role": "user", "content": "What is 47 + 38?"}], "seed": 0}
GAUGES = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
ROUND_SECONDS = {"cpu": 1, "cuda": 6, "vulkan": 6}
FEWEST_ROUNDS = {"cpu": 2, "cuda": 6, "vulkan": 6}
MOST_MORE_ROUNDS = {"cpu": 20, "cuda": 4, "vulkan": 4}
NOISE_KIB = 256
SMALL = ["--max-model-len", 1536, "--max-num-seqs", 3, "--max-num-batched-tokens", 256, "--draft-depth", 2]

HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\n".encode()
BODY = json.dumps(SUM | {"stream": True}).encode()
WHOLE = HEAD + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY
RUDE = [
    b"",
    HEAD,
    WHOLE[:-9],
    WHOLE,
    b"\x16\x03\x01\x02\x00\r\n\r\n",
    HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    HEAD + b"Content-Length: 99999999999\r\n\r\n",
    HEAD + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nnone",
    HEAD + b"Cookie: " + b"a" * 40000,
]


def be_rude(server):
    """Sends each broken request twice, and leaves once in good order and once with a reset."""
    for request in RUDE:
        for resets in (False, True):
            with socket.create_connection(address_of(server)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                client.sendall(request)


def soak(sluice, server, seconds, seed):
    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(checks_of, sluice, server.url, "--only", "soak", "--soak", seconds, "--seed", seed)
        while not traffic.done():
            be_rude(server)
            wait([traffic], timeout=0.5)
    check = traffic.result()["soak"]
    assert check["result"] == "pass", check["detail"]
    assert re.search(r"on 4 routes, [1-9]\d* of them bad and [1-9]\d* abandoned", check["detail"])
    wait_until(lambda: not any(map(server.metric, GAUGES)), "requests or their pages stay in the engine", 30)
    return check["detail"]


def soak_until_steady(sluice, server, device):
    fewest = int(os.environ.get("SLUICE_SOAK_ROUNDS", FEWEST_ROUNDS[device]))
    stretch = max(1, fewest // 4)
    readings = [(0, 0)] * stretch
    for number in range(1, fewest + MOST_MORE_ROUNDS[device] + 1):
        summary = soak(sluice, server, ROUND_SECONDS[device], seed=1000 * number)
        memory, threads = status_field(server, "RssAnon"), status_field(server, "Threads")
        print(f"round {number}: {summary}; {memory} KiB, {threads} threads")
        earlier_memory, earlier_threads = readings[-stretch]
        readings.append((memory, threads))
        if number >= fewest and memory <= earlier_memory + NOISE_KIB and threads <= earlier_threads:
            return True
    return False


@pytest.mark.uninstrumented
def test_a_soak_leaves_the_server_as_it_was(sluice, serve, synth, device):
    # The larger experts reach every tier on a GPU, but are too slow for one core.
    model = synth(*OFFLOADED_MODEL, "--drafters", "dspark") if device != "cpu" else ROOT / "models/pocket"
    spare = 2 if device != "cpu" else 0.1  # more would hold all of the pocket model
    flags = [model, *SMALL, "--drafter", "dspark"]
    seeded = SUM | {"max_tokens": 24, "logprobs": True, "top_logprobs": 2}

    with serve(*flags, "--device", device, *offloading_flags(sluice, device, *flags, spare_mib=spare)) as server:
        first = server.post(CHAT, seeded)["choices"]
        open_at_first = descriptors(server)
        is_steady = soak_until_steady(sluice, server, device)
        assert server.post(CHAT, seeded)["choices"] == first
        wait_until(lambda: descriptors(server) <= open_at_first, "descriptors stay open", 30)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert server.metric("sluice:expert_misses_total") > 0
    assert server.process.returncode == 0
    assert "connection lost" in server.log
    assert not re.findall(r".*(?: 5\d\d [\d.]+ s|error: ).*", server.log)
    assert is_steady, "memory or threads kept growing"
