"""How a job of several ranks starts, idles, stops and fails."""

import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from ranks import RankedServer, is_running, layout, under_mpirun
from test_against_transformers import edit_tensors
from test_prefix_cache import complete
from watching import wait_until


@pytest.fixture(scope="module")
def folder(synth):
    return synth("--layers", 3, "--kv-heads", 1, "--hidden", 128)


@pytest.fixture
def command(sluice, folder):
    def make(*flags, model=folder, device="cpu"):
        return [*map(str, [sluice, "serve", model, "--device", device, "--max-model-len", 32768, "--port", 0, *flags])]

    return make


def open_stream(server, tokens=30000):
    body = {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    stream = urllib.request.urlopen(server.url + "/v1/completions", json.dumps(body).encode(), timeout=60)
    assert stream.readline().startswith(b"data: {")
    return stream


def assert_fails_a_stream_and_ends(server, rank, sent, cause):
    with open_stream(server) as stream:
        os.kill(server.ranks[rank], sent)
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    assert cause in events[-1].get("error", {}).get("message", ""), server.log
    assert server.process.wait(30) != 0
    assert f"the job has failed: {cause}" in server.log
    wait_until(lambda: not any(map(is_running, server.ranks)))


def test_a_killed_rank_fails_the_requests_and_ends_the_job(command, tmp_path):
    with RankedServer(command(*layout(2, 2)), tmp_path / "log") as server:
        assert_fails_a_stream_and_ends(server, 3, signal.SIGKILL, "rank 3 has died of signal 9")


def test_a_killed_rank_does_so_under_mpirun(command, device, tmp_path):
    with RankedServer(under_mpirun(*[command(*layout(2), device=device)] * 2), tmp_path / "log") as server:
        assert_fails_a_stream_and_ends(server, 1, signal.SIGKILL, "mpirun is ending the job, because a rank has died")


@pytest.mark.parametrize("mpirun", [False, True], ids=["own", "mpirun"])
def test_an_idle_job_sleeps_and_a_stalled_rank_ends_it(command, tmp_path, mpirun):
    def busy_seconds():
        fields = [Path(f"/proc/{process}/stat").read_text().rsplit(")")[-1].split() for process in server.ranks]
        return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")

    words = command(*layout(1, 2), "--distributed-timeout-seconds", 2)
    with RankedServer(under_mpirun(words, words) if mpirun else words, tmp_path / "log") as server:
        before = busy_seconds()
        time.sleep(1)
        assert busy_seconds() - before < 0.2  # a rank that spun would take most of that second
        assert_fails_a_stream_and_ends(
            server, 1, signal.SIGSTOP, "rank 1 has stalled: nothing has come from it for 2 s"
        )


def test_ctrl_c_reaches_every_rank_and_requests_still_finish(command, tmp_path):
    with RankedServer(command(*layout(1, 3)), tmp_path / "log") as server, open_stream(server, 300) as stream:
        for process in reversed(server.ranks):
            os.kill(process, signal.SIGINT)
        assert b'"finish_reason":"length"' in stream.read()
        assert server.process.wait(30) == 0
        assert not any(map(is_running, server.ranks))
        assert "error" not in server.log


def test_a_killed_rank_0_leaves_no_orphan(command, tmp_path):
    with RankedServer(command(*layout(1, 3)), tmp_path / "log") as server:
        complete(server, 10)
        assert len(server.ranks) == 3
        assert not any(b"libmpi" in Path(f"/proc/{process}/maps").read_bytes() for process in server.ranks)
        os.kill(server.ranks[2], signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, server.ranks)))


def refusal(words):
    run = subprocess.run(words, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL)
    assert run.returncode != 0
    return run.stderr


def test_ranks_that_disagree_say_how(command, sluice, synth, tmp_path):
    ours = command(*layout(2))
    retrained = synth("--layers", 3, "--kv-heads", 1, "--hidden", 128, "--seed", 1)
    rebuilt = tmp_path / "bin/sluice"
    rebuilt.parent.mkdir()
    (tmp_path / "lib").symlink_to(sluice.parents[1] / "lib")
    with Path(shutil.copy(sluice, rebuilt)).open("ab") as file:
        file.write(b"\0")
    jobs = {
        "--kv-cache-dtype is bf16 on rank 0 and fp8 on rank 1": [ours, [*ours, "--kv-cache-dtype", "fp8"]],
        "disagree: the checkpoint is": [ours, command(*layout(2), model=retrained)],
        "disagree: the build of sluice is": [ours, [rebuilt, *ours[1:]]],
        "mpirun started 3 ranks, but": [ours] * 3,
    }
    for cause, commands in jobs.items():
        assert cause in refusal(under_mpirun(*commands))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_more_ranks_than_gpus_are_refused(command, device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    assert "2 ranks would share rank 0's GPU" in refusal(command(*layout(2), device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("hangs", "cause"), [(True, "has not ended after 6 s"), (False, "arrived changed")])
def test_broken_transfers_end_the_start(command, device, bin_dir, monkeypatch, tmp_path, hangs, cause):
    (tmp_path / "libnccl.so.2").symlink_to(bin_dir / "libbroken_nccl.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    if hangs:
        monkeypatch.setenv("BROKEN_NCCL_HANGS", "1")
    words = command(*layout(2), "--distributed-timeout-seconds", 3, device=device)
    log = refusal(under_mpirun(words, words))
    assert all(text in log for text in [cause, "NCCL_P2P_DISABLE=1", "iommu=pt"]), log


def test_another_ranks_error_is_reported_by_rank_0(command, folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "model")
    edit_tensors(damaged, "layers.2.self_attn.o_proj.weight_scale", lambda scales: scales.fill_(255))
    log = refusal(command(*layout(1, 3), model=damaged))
    assert "the job has failed: rank 2: tensor language_model.model.layers.2.self_attn.o_proj" in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (layout(3), "expected 1, 2, 4 or 8, not 3; --pipeline-parallel-size takes any count"),
        (layout(1, 4), "--pipeline-parallel-size 4 is more than the model's 3 layers"),
        (layout(8, 9), "72 ranks, and a job may have 64"),
        ([*layout(2), "--own-rank", 1], "only for the processes that rank 0 starts"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(command, flags, cause):
    assert cause in refusal(command(*flags))
