"""--cache-dir through upgrades, copies of the model, deletion and a disk that hangs."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from conftest import Server
from short_memory import offloading_flags
from test_prefix_cache import FAILURES, FROM_DISK, PAGE, TO_DISK, complete
from watching import wait_until

READING = "reading weights that it has not seen"


@pytest.fixture(scope="module")
def model(synth):
    return synth("--layers", 2, "--hidden", 128, "--kv-heads", 1, "--shard-size", "300KB")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def flags(cache):
    return ["--device", "cpu", "--max-model-len", 2048, "--cache-dir", cache]


def unusable(server):
    return re.findall(r"this server cannot use [\d.]+ \w+ (.*); it will age out", server.log)


def test_a_copied_model_and_another_build_keep_the_pages(serve, sluice, model, flags, tmp_path):
    with serve(model, *flags) as first:
        expected, _ = complete(first, 300)
        assert READING in first.log
    with serve(model, *flags) as again:
        assert READING not in again.log

    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)  # with new times, as from cp -r
    rebuilt = tmp_path / "bin/sluice"
    rebuilt.parent.mkdir()
    (tmp_path / "lib").symlink_to(sluice.parent.parent / "lib")
    shutil.copy(sluice, rebuilt)
    with rebuilt.open("ab") as program:
        program.write(b"another build")
    with Server([rebuilt, "serve", copy, *map(str, flags), "--port", "0"], tmp_path / "log") as second:
        assert complete(second, 300) == (expected, 2 * PAGE)
        assert unusable(second) == []


def flip_a_bit(folder, tensor):
    """In the tensor's last value, which no sample covers. The file's size and time stay."""
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][tensor]
    before = shard.stat()
    with shard.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        place = file.seek(header[tensor]["data_offsets"][1] - 2, os.SEEK_CUR)
        value = file.read(1)[0]
        file.seek(place)
        file.write(bytes([value ^ 1]))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_that_differ_in_one_bit_get_no_page(serve, model, flags, cache, tmp_path, ranks):
    edited = shutil.copytree(model, tmp_path / "edited")
    flags = [edited, *flags, "--pipeline-parallel-size", ranks]
    with serve(*flags) as before:
        complete(before, 300)
    flip_a_bit(edited, "language_model.model.layers.0.self_attn.o_proj.weight")
    with serve(*flags) as after:
        assert complete(after, 300)[1] == 0
        assert unusable(after) == ["of other weights, another config or another layout of ranks"] * ranks
    # The last rank's weights are as they were, but its inputs are not, so it too has new pages beside the old.
    assert len(list((cache / ("rank-1" if ranks > 1 else "") / "records").iterdir())) == 4


def test_the_log_says_what_is_of_no_use(serve, model, flags, cache):
    with serve(model, *flags) as server:
        complete(server, 300)
    size = sum(record.stat().st_size for record in (cache / "records").iterdir())
    with serve(model, *flags, "--kv-cache-dtype", "fp8") as server:
        assert f"cannot use {size / 1024:.1f} KiB of another drafter or --kv-cache-dtype" in server.log


def test_a_folder_that_is_deleted_is_made_again(serve, model, flags, cache):
    with serve(model, *flags) as server:
        complete(server, 300)
        wait_until(lambda: server.metric(TO_DISK) == 2)
        shutil.rmtree(cache)
        expected, _ = complete(server, 300, seed=1)
    with serve(model, *flags) as restarted:
        assert complete(restarted, 300, seed=1) == (expected, 2 * PAGE)


def test_a_folder_of_the_first_release_gives_its_heat(serve, sluice, synth, cache):
    """That release wrote the record in cache-0.1, for this model with these times."""
    folder = synth("--layers", 5, "--kv-heads", 1, "--experts", 16, "--expert-width", 1024)
    for file in folder.iterdir():
        os.utime(file, (1_700_000_000, 1_700_000_000))
    shutil.copytree(Path(__file__).parent / "cache-0.1", cache)
    (cache / "records" / ("ab" * 32)).write_bytes(bytes(4096))  # for a page, which is never opened
    limits = ["--max-model-len", 2048, "--max-num-seqs", 2, "--max-num-batched-tokens", 1024]
    with serve(
        folder, "--device", "cpu", "--cache-dir", cache, *limits, *offloading_flags(sluice, "cpu", folder, *limits)
    ) as server:
        assert "placing the experts as they were last used" in server.log
        assert "cannot use 4.0 KiB from Sluice 0.1" in server.log


@pytest.mark.uninstrumented
def test_a_disk_that_hangs_stops_neither_requests_nor_the_shutdown(serve, model, flags, cache, stall):
    with serve(model, *flags) as first:
        expected, _ = complete(first, 1300)
        other, _ = complete(first, 300, seed=1)
    with serve(model, *flags) as server:
        stall.symlink_to(cache)
        assert complete(server, 1300) == (expected, 0)
        server.wait_for_log("a read from the cache folder has not ended")

        stall.unlink()
        seeds = iter(range(2, 250))
        wait_until(lambda: complete(server, 130, next(seeds)) and server.metric(TO_DISK) > 0)
        assert complete(server, 300, seed=1) == (other, 2 * PAGE)
        wait_until(lambda: server.metric(FROM_DISK) == 2)

        stall.symlink_to(cache)
        failures = server.metric(FAILURES)
        complete(server, 1300, seed=250, cache_salt="new")
        wait_until(lambda: server.metric(FAILURES) >= failures + 10)
    assert server.process.returncode == 0


@pytest.mark.uninstrumented
def test_a_start_on_a_disk_that_hangs_can_be_stopped(sluice, model, flags, cache, stall):
    stall.symlink_to(cache)
    with subprocess.Popen([sluice, "serve", model, *map(str, flags), "--port", "0"], stderr=subprocess.PIPE) as server:
        try:
            wait_until((cache / "records").exists)
            server.send_signal(signal.SIGINT)
            assert b"interrupted" in server.communicate(timeout=20)[1]
        finally:
            server.kill()
