"""`sluice pull` and models by name, against a hub on loopback, and beside Hugging Face's own client."""

import os
import pty
import random
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.utils
import pytest

from conftest import ROOT
from fake_hub import REPOSITORY, FakeHub, blob_name

POCKET = ROOT / "models/pocket"
SHARD = "model-00001.safetensors"
WEIGHTS = random.Random(0).randbytes(200_000)
FILES = {
    "config.json": (POCKET / "config.json").read_bytes(),
    "LICENSE": "You shall prominently display “Built with MiniMax M3”.".encode(),
    SHARD: WEIGHTS,
    "dspark/same again.safetensors": WEIGHTS,
    "dspark/model.safetensors": WEIGHTS[:1000],
    "notes/50% #1 é?.txt": b"text",
    "empty": b"",
}
ONE_COPY = {path: data for path, data in FILES.items() if "same" not in path}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    with FakeHub() as running:
        for name, value in {"HF_HOME": tmp_path / "my home", "HF_ENDPOINT": running.url + "/"}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        running.cache = tmp_path / "my home/hub"
        running.partial = running.cache / f"models--acme--pocket/blobs/{blob_name(SHARD, WEIGHTS)}.incomplete"
        running.first = running.publish(ONE_COPY)
        yield running


@pytest.fixture
def run(sluice):
    def call(*arguments, status=0, **options):
        result = subprocess.run([sluice, *arguments], capture_output=True, text=True, timeout=60, **options)
        assert result.returncode == status, result.stderr
        return result

    return call


@pytest.fixture
def pull(run):
    return lambda name=REPOSITORY, *flags: Path(run("pull", name, *flags).stdout.rstrip("\n"))


def their_download(hub, **options):
    return Path(
        huggingface_hub.snapshot_download(REPOSITORY, cache_dir=hub.cache, endpoint=hub.url, token=False, **options)
    )


def start_held_pull(sluice, hub):
    hub.faults[SHARD] = ["held"]
    process = subprocess.Popen([sluice, "pull", REPOSITORY], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while not (hub.partial.exists() and hub.partial.stat().st_size == len(WEIGHTS) // 2):
        assert process.poll() is None
        time.sleep(0.005)
    return process


def starts_of(hub, path=SHARD):
    return [start for downloaded, start in hub.downloads if downloaded == path]


def test_their_client_reads_what_we_wrote(hub, run):
    commit = hub.publish(FILES)
    result = run("pull", REPOSITORY)
    folder = hub.cache / "models--acme--pocket/snapshots" / commit
    assert result.stdout == f"{folder}\n"
    assert contents(folder) == FILES
    assert len(hub.downloads) == len(FILES) - 2  # neither the copy nor the empty file
    for words in ('"Built with MiniMax M3"', "notify MiniMax", "$20M", str(folder / "LICENSE")):
        assert words in result.stderr

    hub.downloads.clear()
    assert their_download(hub, local_files_only=True) == their_download(hub) == folder
    assert hub.downloads == []
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert scan.warnings == []
    [[revision]] = [repository.revisions for repository in scan.repos]
    assert (revision.commit_hash, revision.refs, revision.nb_files) == (commit, {"main"}, len(FILES))
    listed = huggingface_hub.get_cached_repo_tree(REPOSITORY, cache_dir=hub.cache)
    assert {file.path: file.size for file in listed} == {path: len(data) for path, data in FILES.items()}


def test_list_and_rm_see_both_clients_downloads_and_keep_what_revisions_share(hub, run, pull):
    assert run("list").stdout == ""
    old = their_download(hub, revision=hub.publish(ONE_COPY | {"old.safetensors": b"1" * 5000}, ref="v1"))
    their_download(hub, revision="v1")
    kept = pull()
    name, size, unit, revisions = run("list").stdout.splitlines()[1].split(maxsplit=3)
    [repository] = huggingface_hub.scan_cache_dir(hub.cache).repos
    assert (name, size, unit) == (REPOSITORY, f"{repository.size_on_disk / 1024:.1f}", "KiB")
    assert set(revisions.split(", ")) == {f"{old.name[:8]} (v1)", f"{kept.name[:8]} (main)"}

    assert "did you mean acme/pocket?" in run("rm", "acme/pocker", status=1).stderr
    assert "no revision v2" in run("rm", REPOSITORY + "@v2", status=1).stderr
    assert "4.9 KiB" in run("rm", f"{REPOSITORY}@{old.name[:8]}", input="").stderr
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert (scan.warnings, scan.size_on_disk, contents(kept)) == ([], repository.size_on_disk - 5000, ONE_COPY)
    assert len(os.listdir(kept.parents[1] / "blobs")) == len(ONE_COPY)

    keyboard, terminal = pty.openpty()
    for answer, status in [(b"\n", 1), (b"Y\n", 0)]:
        assert kept.exists()
        os.write(keyboard, answer)
        assert "Delete acme/pocket" in run("rm", REPOSITORY, stdin=terminal, status=status).stderr
    os.close(keyboard)
    os.close(terminal)
    assert list(hub.cache.glob("models--*")) == []


def test_a_download_in_progress_is_listed_as_partial_and_is_not_removed(sluice, hub, run):
    with start_held_pull(sluice, hub) as process:
        assert "(partial)" in run("list").stdout
        assert "is being downloaded" in run("rm", "--yes", REPOSITORY, status=1).stderr
        process.kill()
    run("rm", "--yes", REPOSITORY)
    assert not hub.partial.exists()


def test_we_serve_what_their_client_wrote_and_fetch_what_it_left_out(hub, serve, run, monkeypatch):
    hub.publish(contents(POCKET))
    folder = their_download(hub, ignore_patterns=["tokenizer.json", "dflash2/*"])
    hub.publish(ONE_COPY)  # a newer commit is for `pull` to find
    hub.downloads.clear()
    with serve(REPOSITORY, "--device", "cpu") as server:
        reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "6 * 7"}], "seed": 0})
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (REPOSITORY, "6 * 7 = 42")
    assert {path for path, _ in hub.downloads} == {"tokenizer.json", "dflash2/config.json", "dflash2/model.safetensors"}
    assert "if it derives from MiniMax's weights" in server.log

    hub.requests.clear()
    assert "match the hub's hashes" in run("check", REPOSITORY).stdout
    shutil.rmtree(folder.parents[1] / "trees")  # as older clients leave it
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "6 * 7 = 42" in run("chat", REPOSITORY, "--device", "cpu", "--seed", "0", input="6 * 7\n").stdout
    assert hub.requests == []


@pytest.mark.parametrize(
    "command",
    [["serve", "--port", "0"], ["chat"], ["bench"], ["check"], ["convert", "--to", "mix34"]],
    ids=lambda command: command[0],
)
def test_another_architecture_is_refused_before_its_weights(hub, run, command):
    hub.publish({"config.json": b'{"model_type": "llama"}', SHARD: WEIGHTS})
    output = ["out"] if command[0] == "convert" else []
    assert "Sluice cannot serve acme/pocket" in run(*command, REPOSITORY, *output, status=1, input="").stderr
    assert hub.downloads == [("config.json", 0)]


def test_a_folder_comes_before_a_name_and_a_mistake_names_both(hub, run):
    assert (
        f"there is no folder 'acme/pocker', and {hub.url} has no model" in run("check", "acme/pocker", status=1).stderr
    )
    assert "has no revision 'v9'" in run("pull", REPOSITORY + "@v9", status=1).stderr
    hub.requests.clear()
    for name in ("pocket", "a/b/c", "../x", "a--b/c", "a/b@", "a/b@../../x"):
        assert "expected ORG/NAME" in run("pull", name, status=2).stderr
    Path("acme").mkdir()
    Path(REPOSITORY).symlink_to(POCKET)
    run("check", REPOSITORY)
    assert hub.requests == []
    assert not hub.cache.exists()


def test_an_update_fetches_only_changes_and_moves_the_ref_when_it_is_whole(hub, run, pull):
    old = pull()
    newer = ONE_COPY | {"dspark/model.safetensors": b"retrained"}
    hub.publish(newer, ref="refs/pr/1")
    hub.refs["main"] = hub.refs["refs/pr/1"]
    hub.faults["dspark/model.safetensors"] = [403]
    assert "status 403" in run("pull", REPOSITORY, status=1).stderr
    assert their_download(hub, local_files_only=True) == old

    hub.downloads.clear()
    assert contents(pull()) == newer
    assert pull(REPOSITORY + "@refs/pr/1") == their_download(hub, revision="refs/pr/1", local_files_only=True) != old
    assert hub.downloads == [("dspark/model.safetensors", 0)]
    hub.requests.clear()
    assert pull(f"{REPOSITORY}@{hub.first}") == old
    assert hub.requests == []


def test_a_spent_rate_limit_is_waited_out(hub, run):
    hub.limits = [{"RateLimit": '"api";r=0;t=0', "Retry-After": 9}, {"RateLimit": '"api";r=40;t=200'}]
    first, second = (line for line in run("pull", REPOSITORY).stderr.splitlines() if "status 429" in line)
    assert "HF_TOKEN" in first
    assert first.endswith("trying again in 1 s")
    assert second.endswith("trying again in 0.5 s")


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["cut", 503, "cut", 429], [0, 100_000, 100_000, 150_000, 150_000]),
        (["cut", "no ranges"], [0, 100_000]),
        (["cut", "wrong"], [0, 100_000, 0]),
    ],
)
def test_passing_faults_are_outlasted(hub, pull, faults, starts):
    hub.faults[SHARD] = list(faults)
    assert contents(pull()) == ONE_COPY
    assert starts_of(hub) == starts


@pytest.mark.parametrize(
    ("path", "faults", "cause"),
    [
        (SHARD, ["wrong"] * 2, "twice without the hash"),
        ("config.json", ["wrong"] * 2, "twice without the hash"),
        (SHARD, [500] * 13, "status 500 for acme/pocket's model-00001.safetensors (tried 13 times)"),
        (SHARD, ["long"], "than its 200000 bytes"),
    ],
)
def test_lasting_faults_leave_no_wrong_file(hub, run, pull, path, faults, cause):
    hub.faults[path] = list(faults)
    assert cause in run("pull", REPOSITORY, status=1).stderr
    assert not (hub.partial.parent / blob_name(path, FILES[path])).exists()
    assert contents(pull()) == ONE_COPY


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        ({"size": 1 << 43}, "needs 8.0 TiB more on the disk"),
        ({"path": "../../../outside"}, "not a path within the repository"),
        ({"lfs": {"oid": "../" * 21 + "x"}}, "must be 64 hexadecimal digits"),
        ({"lfs": {"oid": "*" * 64}}, "the model is gated"),
    ],
)
def test_a_listing_that_cannot_be_followed_is_refused_first(hub, run, lie, cause):
    hub.lies[SHARD] = lie
    assert cause in run("pull", REPOSITORY, status=1).stderr
    assert {path for path, _ in hub.downloads} <= {"config.json", "LICENSE"}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_pull_goes_on_from_where_it_was(hub, sluice, pull, stop, status):
    with start_held_pull(sluice, hub) as process:
        process.send_signal(stop)
        assert process.wait(10) == status
    assert contents(pull()) == ONE_COPY
    assert starts_of(hub) == [0, 100_000]


def test_files_come_side_by_side_and_a_terminal_shows_how_far(hub, sluice):
    hub.faults = {SHARD: ["held"], "dspark/model.safetensors": ["held"]}
    ours, theirs = pty.openpty()
    with subprocess.Popen([sluice, "pull", REPOSITORY], stderr=theirs) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        while b"downloading [=====     ] 50% of 196.3 KiB" not in shown:  # half of each, and the small files
            assert select.select([terminal], [], [], 60)[0], shown
            shown += terminal.read(4096)
        hub.released.set()
        assert process.wait(60) == 0


def test_two_pulls_at_once_fetch_each_file_once(hub, sluice):
    with start_held_pull(sluice, hub) as first:
        lock = hub.cache / ".locks/models--acme--pocket" / hub.partial.with_suffix(".lock").name
        with pytest.raises(TimeoutError), huggingface_hub.utils.WeakFileLock(lock, timeout=0.01):
            pass
        with subprocess.Popen(
            [sluice, "pull", REPOSITORY], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as second:
            waited = any("another process" in line for line in second.stderr)
            hub.released.set()
            folders = {process.communicate(timeout=60)[0].rstrip("\n") for process in (first, second)}
    assert (waited, first.returncode, second.returncode) == (True, 0, 0)
    assert [contents(folder) for folder in folders] == [ONE_COPY]
    assert len(hub.downloads) == len(set(hub.downloads))
    assert starts_of(hub) == [0]


def test_the_token_goes_only_to_the_endpoint(hub, run, monkeypatch):
    hub.token = "hf_secret"
    hub.link_url = hub.store_url  # as a mirror's links name another host
    assert f"accept its terms at {hub.url}/acme/pocket, and set HF_TOKEN" in run("pull", REPOSITORY, status=1).stderr

    hub.cache.parent.mkdir()
    (hub.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    for token, cause in (("hf_secret\r\nX: y", "HF_TOKEN does not hold a token"), ("hf_secret2", "token is valid")):
        complaint = run("pull", REPOSITORY, status=1, env=os.environ | {"HF_TOKEN": token}).stderr
        assert cause in complaint
        assert "hf_secret" not in complaint

    hub.requests.clear()
    run("pull", REPOSITORY)
    assert set(hub.requests) == {(False, "Bearer hf_secret"), (True, None)}
    hub.requests.clear()
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.store_url = hub.store_url.replace("localhost", "127.0.0.1")  # the same host, but another port
    run("pull", REPOSITORY, env=os.environ | {"HF_HOME": "other"})
    assert set(hub.requests) == {(False, "Bearer hf_secret"), (True, None)}


def test_offline_uses_only_the_cache(hub, run, pull):
    offline = os.environ | {"HF_HUB_OFFLINE": "True"}
    assert "HF_HUB_OFFLINE is set, and acme/pocket is not in" in run("pull", REPOSITORY, status=1, env=offline).stderr
    assert hub.requests == []
    folder = pull()
    hub.requests.clear()
    assert run("pull", REPOSITORY, env=offline).stdout == f"{folder}\n"
    (folder / SHARD).resolve().unlink()
    assert f"acme/pocket's {SHARD} is not in" in run("check", REPOSITORY, status=1, env=offline).stderr
    assert hub.requests == []


def test_damage_on_the_disk_is_found_and_mended(hub, run, pull):
    folder = pull()
    (folder / SHARD).write_bytes(WEIGHTS[::-1])
    (folder / "dspark/model.safetensors").write_bytes(b"truncated")
    hub.downloads.clear()
    complaint = run("check", REPOSITORY, status=1).stderr
    assert f"{SHARD} is damaged" in complaint
    assert "sluice pull --verify acme/pocket" in complaint
    assert contents(pull(REPOSITORY, "--verify")) == ONE_COPY
    assert hub.downloads == [("dspark/model.safetensors", 0), (SHARD, 0)]


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/y", "HF_HUB_CACHE": "z"}, "z"),
    ],
)
def test_the_cache_is_where_their_client_looks(hub, run, tmp_path, variables, cache):
    settings = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, **variables}
    assert run("pull", REPOSITORY, env=settings).stdout.startswith(f"{tmp_path / cache}/models--acme--pocket/")


def test_a_quantisation_fetches_that_set_of_gguf_files_alone(hub, run, pull, synth, serve):
    parts = sorted(synth("--layers", 2, "--kv-heads", 1, "--format", "ud-iq1_m", "--shard-size", "1MB").iterdir())
    wanted = {f"UD-IQ1_M/{part.name.replace('model', 'M3-UD-IQ1_M')}": part.read_bytes() for part in parts}
    wanted["mmproj-BF16.gguf"] = b"the exact tower"
    others = {"M3-Q8_0.gguf": b"not this", "UD-Q8_0/M3-UD-Q8_0.gguf": b"nor this", "mmproj-F16.gguf": b"rounded"}
    hub.publish(wanted | others)
    assert "with one of UD-IQ1_M, Q8_0, UD-Q8_0" in run("pull", REPOSITORY, status=1).stderr
    assert "sluice pull" in run("plan", REPOSITORY + ":UD-IQ1_M", status=1).stderr
    with serve(REPOSITORY + ":iq1_m", "--device", "cpu", "--max-model-len", 256) as server:
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})["model"] == REPOSITORY + ":UD-IQ1_M"
    first = pull(REPOSITORY + ":UD-IQ1_M@main")
    assert contents(first.parents[1]) == wanted
    assert "match the hub's hashes" in run("check", REPOSITORY + ":UD-IQ1_M").stdout
    assert "M3-Q8_0.gguf is not a GGUF file" in run("check", REPOSITORY + ":Q8_0", status=1).stderr
    assert "cannot delete one set" in run("rm", REPOSITORY + ":Q8_0", status=1).stderr
