"""What `sluice bench` prints and refuses. Nothing here depends on how fast it runs."""

import json
import os
import re
import statistics
import subprocess

import pytest

SIZES = {"--prompt-tokens": 40, "--context-tokens": 20, "--new-tokens": 4, "--repeats": 1, "--max-model-len": 256}


def bench(sluice, changes, *flags, stdout=subprocess.PIPE):
    pairs = [str(word) for pair in (SIZES | changes).items() if pair[1] is not None for word in pair]
    command = [sluice, "bench", "synthetic:tiny", "--device", "cpu", *pairs, *flags]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=120)


def test_the_table_has_a_row_for_each_test_and_says_that_the_weights_are_random(sluice):
    run = bench(sluice, {"--streams": "1,3"})
    assert run.returncode == 0, run.stderr
    title, heading, *rows = run.stdout.splitlines()
    assert re.match(r"synthetic:tiny on CPU, .*random weights", title)
    assert heading.split() == ["test", "streams", "prompt", "new", "tokens/s", "range"]
    assert [" ".join(row.split()[:4]) for row in rows] == ["prefill 1 40 1", "decode 1 20 4", "decode 3 20 4"]


def test_json_gives_each_run_and_their_median(sluice):
    run = bench(sluice, {"--streams": 2, "--repeats": 4}, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert (report["model"], report["random_weights"]) == ("synthetic:tiny", True)
    assert [(result["test"], result["streams"]) for result in report["results"]] == [("prefill", 1), ("decode", 2)]
    for result in report["results"]:
        assert len(result["runs"]) == 4
        assert result["tokens_per_second"] == statistics.median(result["runs"]) > 0


@pytest.mark.parametrize(
    ("changes", "status", "complaint"),
    [
        ({"--streams": "1,0"}, 2, "--streams"),
        ({"--streams": 33}, 2, "--max-num-seqs 33"),
        ({"--repeats": 0}, 2, "--repeats"),
        ({"--prompt-tokens": "8k"}, 2, "--prompt-tokens"),
        ({"--max-model-len": 40}, 1, "window of 41 tokens"),
        ({"--max-model-len": None, "--new-tokens": 2**24}, 1, "the window is 1048576"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_the_load(sluice, changes, status, complaint):
    run = bench(sluice, changes)
    assert (run.returncode, run.stdout) == (status, "")
    assert complaint in run.stderr
    assert "loading weights" not in run.stderr


def test_streams_that_the_cache_cannot_hold_together_are_refused(sluice):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > 2**41:
        pytest.skip("this machine may have room for 1.2 TiB of cache")
    run = bench(sluice, {"--max-model-len": None, "--context-tokens": 10**6, "--streams": 256, "--max-num-seqs": 256})
    assert run.returncode == 1
    assert re.search("the cache holds|needs a window", run.stderr)  # the second where even one is too many


def test_results_that_cannot_be_written_are_a_failure(sluice):
    with open("/dev/full", "w") as full:
        run = bench(sluice, {}, stdout=full)
    assert run.returncode == 1
    assert "cannot write the results" in run.stderr
