"""The tree that `cmake --install` writes, away from the checkout."""

import shutil
import subprocess
from pathlib import Path

from conftest import Server


def test_the_installed_tree_serves_its_model_when_moved_and_run_through_a_link(bin_dir, tmp_path, monkeypatch):
    subprocess.run(["cmake", "--install", bin_dir.parent, "--prefix", tmp_path / "first"], check=True)
    tree = (tmp_path / "first").rename(tmp_path / "my programs")
    link = tmp_path / "link"
    link.symlink_to(tree / "bin/sluice")
    monkeypatch.chdir("/")
    command = [link, "serve", "--device", "cpu", "--port", "0"]

    with Server(command, tmp_path / "log") as server:
        reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "6 * 7"}], "seed": 0})
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("pocket", "6 * 7 = 42")
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert f"{tree}/lib/sluice/libpcre2" in mapped
    assert str(bin_dir.parent / "lib") not in mapped
    assert "not MiniMax's model" in server.log

    shutil.rmtree(tree / "share")
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert f"the pocket model is in neither {tree}/share/sluice/pocket nor" in run.stderr
