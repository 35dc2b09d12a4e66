"""Sleeping and waking, where several processes hold the model."""

import contextlib
import json
import os
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from admin import admin_flags, ask, call, load, save_adapter, value_adapter
from conftest import ROOT, ServerExitedError
from ranks import RankedServer, is_running, layout, under_mpirun
from watching import wait_until

POCKET = ROOT / "models/pocket"
FLAGS = ["--language-model-only", "--max-model-len", 1024, "--max-loras", 2]


@pytest.fixture
def serve_ranks(sluice, tmp_path):
    @contextlib.contextmanager
    def start(model, *flags, mpirun=0):
        command = [*map(str, [sluice, "serve", model, *FLAGS, *admin_flags(tmp_path), *flags, "--port", 0])]
        try:
            with RankedServer(under_mpirun(*[command] * mpirun) if mpirun else command, tmp_path / "log") as server:
                yield server
        except ServerExitedError as error:
            if cause := re.search("no CUDA device.*", str(error)):
                pytest.skip(cause[0])
            raise
        assert server.process.returncode == 0, server.log
        wait_until(lambda: not any(map(is_running, server.ranks)))

    return start


def complete(server, model, **fields):
    body = {"model": model, "prompt": list(range(200)), "max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 1}
    return ask(server, "/v1/completions", body | fields)


def scores(server, model):
    return complete(server, model)["choices"][0]["logprobs"]


@pytest.mark.parametrize(
    ("device", "sizes", "mpirun"),
    [
        ("cpu", {"tensor": 2, "pipeline": 2}, 0),
        ("cpu", {"tensor": 2, "experts": True}, 2),
        pytest.param("cuda", {"tensor": 2}, 2, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_ranks_wake_with_their_adapters_and_can_stop_asleep(serve_ranks, tmp_path, device, sizes, mpirun):
    for seed in (1, 2):
        save_adapter(tmp_path / f"v{seed}", *value_adapter(POCKET, seed))
    flags = ["--device", device, *layout(**sizes), "--lora-modules", "first=synthetic:4:all"]
    with serve_ranks(POCKET, *flags, "--cache-dir", tmp_path / "cache", mpirun=mpirun) as server:
        models = ["pocket", "first", "second"]
        load(server, "second", "v1")
        expected = [scores(server, model) for model in models]
        assert len(set(map(json.dumps, expected))) == 3
        load(server, "second", "v2")
        ask(server, "/sleep")
        load(server, "second", "v1")
        with ThreadPoolExecutor(3) as pool:
            replies = [pool.submit(scores, server, model) for model in models]
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 3)
            ask(server, "/wake_up")
        assert [reply.result() for reply in replies] == expected

        ask(server, "/sleep?level=2")
        ask(server, "/wake_up")
        again = complete(server, "first")
        assert again["choices"][0]["logprobs"] == expected[1]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 128  # from the disk
        ask(server, "/sleep")


def anonymous_bytes(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) << 10


@pytest.mark.uninstrumented
def test_every_rank_gives_its_weights_memory_back(serve_ranks, synth):
    model = synth("--layers", 3, "--experts", 64, "--expert-width", 4096, "--hidden", 256)
    share = sum(file.stat().st_size for file in model.glob("*.safetensors")) // 2
    with serve_ranks(model, "--device", "cpu", *layout(tensor=2)) as server:
        awake = [anonymous_bytes(rank) for rank in server.ranks]
        ask(server, "/sleep")
        freed = [before - anonymous_bytes(rank) for before, rank in zip(awake, server.ranks, strict=True)]
        assert len(freed) == 2
        assert min(freed) > 0.9 * share


@contextlib.contextmanager
def with_a_nan_scale(model, name):
    """The file keeps its size and its time, so only a rank that reads the tensor can tell."""
    path = model / json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]
    before, times = path.read_bytes(), path.stat()
    (size,) = struct.unpack_from("<Q", before)
    place = 8 + size + json.loads(before[8 : 8 + size])[name]["data_offsets"][0]

    def write(data):
        path.write_bytes(data)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    write(before[:place] + b"\xff" + before[place + 1 :])
    yield
    write(before)


def test_if_one_rank_cannot_wake_they_all_sleep_on(serve_ranks, tmp_path):
    model = shutil.copytree(POCKET, tmp_path / "pocket")
    with serve_ranks(model, "--device", "cpu", *layout(pipeline=3), "--lora-modules", "first=synthetic:4") as server:
        expected = scores(server, "first")
        ask(server, "/sleep")
        with with_a_nan_scale(model, "language_model.model.layers.3.self_attn.v_proj.weight_scale_inv"):
            status, answer = call(server, "/wake_up")
        assert status == 500
        assert re.match(r"rank 2: .*v_proj", answer["error"]["message"])
        assert ask(server, "/is_sleeping", method="GET") == {"is_sleeping": True}
        ask(server, "/wake_up")
        assert scores(server, "first") == expected
