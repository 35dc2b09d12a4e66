"""Serving a model that does not fit its device, through the real server."""

import array
import json
import os
import pty
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from short_memory import LAYER_EXPERTS, OFFLOADED_MODEL, offloading_flags

SMALL = ["--max-model-len", 2560, "--max-num-seqs", 2, "--max-num-batched-tokens", 1024]


@pytest.fixture(scope="module")
def folder(synth):
    return synth(*OFFLOADED_MODEL)


@pytest.fixture(scope="module")
def tight(sluice, folder, device):
    return offloading_flags(sluice, device, folder, *SMALL)


def complete(server, seed, prompt_tokens=2200):
    prompt = [(seed + index * index * 7) % 250 for index in range(prompt_tokens)]
    body = {"prompt": prompt, "max_tokens": 40, "seed": seed, "logprobs": 3, "ignore_eos": True}
    return server.post("/v1/completions", body)["choices"][0]


def test_replies_have_the_same_bits_from_every_tier(serve, folder, device, tight):
    with serve(folder, "--device", device, *SMALL) as server:
        expected = [complete(server, 1), complete(server, 2, 90)]
        assert server.metric("sluice:expert_misses_total") == 0
    with serve(folder, "--device", device, *SMALL, *tight) as server, ThreadPoolExecutor() as pool:
        assert list(pool.map(complete, [server] * 2, [1, 2], [2200, 90])) == expected
        assert server.metric("sluice:expert_misses_total") > 0
        assert "disk: experts are read from the checkpoint" in server.log


def test_a_restart_takes_up_the_experts_heat(serve, folder, device, tight, tmp_path):
    for is_restart in (False, True):
        with serve(folder, "--device", device, *SMALL, *tight, "--cache-dir", tmp_path) as server:
            assert ("placing the experts as they were last used" in server.log) == is_restart
            if not is_restart:
                complete(server, 1, 20)
        (record,) = (tmp_path / "records").iterdir()
        heat = array.array("f", record.read_bytes()[64:])
        assert len(heat) == 5 * LAYER_EXPERTS
        assert len(set(heat)) > 8


def truncate(shard):
    os.truncate(shard, 1000)


def overwrite(shard):
    shard.write_bytes(bytes(shard.stat().st_size))


@pytest.mark.parametrize(("damage", "cause"), [(truncate, "truncated|changed"), (overwrite, "changed while in use")])
def test_a_shard_damaged_while_in_use_fails_requests_and_ends_the_server(
    serve, folder, device, tight, tmp_path, damage, cause
):
    copy = shutil.copytree(folder, tmp_path / "model")
    with serve(copy, "--device", device, *SMALL, *tight) as server:
        complete(server, 1, 2500)  # its pages leave the GPU few experts
        for shard in copy.glob("*.safetensors"):
            damage(shard)
        request = urllib.request.Request(server.url + "/v1/completions", json.dumps({"prompt": [*range(200)]}).encode())
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request, timeout=60)
        assert refusal.value.code == 500
        assert re.search(rf"\.safetensors.*({cause})", refusal.value.read().decode())
        assert server.process.wait(30) == 1
        assert re.search(rf"error: exiting, because the engine has failed: .*({cause})", server.log.splitlines()[-1])


def test_a_fault_ends_a_chat_at_a_terminal(sluice, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    flags = [*SMALL, "--device", "cpu", "--threads", 1, *offloading_flags(sluice, "cpu", folder, *SMALL)]
    keyboard, terminal = pty.openpty()
    with subprocess.Popen([sluice, "chat", copy, *map(str, flags)], stdin=terminal, stderr=terminal) as chat:
        try:
            os.close(terminal)
            shown = b""
            while b"> " not in shown:
                shown += os.read(keyboard, 4096)
            for shard in copy.glob("*.safetensors"):
                os.utime(shard, (1, 1))
            os.write(keyboard, b"Tell me about rivers.\r")
            assert chat.wait(30) == 1
        finally:
            chat.kill()
            os.close(keyboard)


def test_every_thread_of_an_idle_server_sleeps(serve, folder, device, tight):
    def ticks():
        with open(f"/proc/{server.process.pid}/stat") as stat:
            return sum(map(int, stat.read().rsplit(")")[1].split()[11:13]))

    with serve(folder, "--device", device, *SMALL, *tight) as server:
        complete(server, 1, 50)
        for _ in range(20):  # a thread that spins would count in every one
            before = ticks()
            time.sleep(0.5)
            if ticks() == before:
                return
    pytest.fail("the server kept using the CPU")


@pytest.mark.parametrize("size", ["0", "0G", "-4G", "80", "G", "1e3G", "nanG", "infG", "9999999T", "8 apples", "1GiBs"])
@pytest.mark.parametrize("flag", ["--gpu-memory", "--host-memory"])
def test_a_size_that_makes_no_sense_is_refused(sluice, flag, size):
    run = subprocess.run([sluice, "serve", f"{flag}={size}"], capture_output=True, text=True, timeout=60)
    assert run.returncode == 2
    assert f"{flag}: expected a size" in run.stderr


@pytest.mark.parametrize(("size", "shown"), [("900T", "900.0 TiB"), ("900 tib", "900.0 TiB"), ("900TB", "818.5 TiB")])
def test_more_memory_than_is_free_is_refused(sluice, size, shown):
    command = [sluice, "serve", "synthetic:tiny", "--port", "0", "--host-memory", size]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert f"--host-memory {shown} is more than the" in run.stderr
