"""What `sluice bench` prints and refuses. Nothing here depends on how fast it runs."""

import json
import os
import re
import statistics
import subprocess

import pytest

SIZES = {
    "--prompt-tokens": 40,
    "--context-tokens": 130,
    "--turn-tokens": 9,
    "--new-tokens": 4,
    "--repeats": 1,
    "--max-model-len": 4096,
    "--host-memory": "1G",
}


def bench(sluice, changes, *flags, stdout=subprocess.PIPE, model="synthetic:tiny"):
    pairs = [str(word) for pair in (SIZES | changes).items() if pair[1] is not None for word in pair]
    command = [sluice, "bench", model, "--device", "cpu", *pairs, *flags]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=120)


def test_the_table_has_a_row_for_each_test_and_says_that_the_weights_are_random(sluice):
    run = bench(sluice, {"--streams": "1,3"})
    assert run.returncode == 0, run.stderr
    title, ceilings, heading, *rows = run.stdout.splitlines()
    assert re.match(r"synthetic:tiny on CPU, .*random weights, synthetic routing", title)
    assert re.fullmatch(r"ceilings: host memory [\d.]+ GB/s", ceilings)
    assert heading.split() == ["test", "streams", "prompt", "new", "tokens/s", "of", "limit", "range"]
    names = [" ".join(row.split()[:4]) for row in rows[::2]]
    assert names == ["prefill 1 40 1", "decode 1 130 4", "decode 3 130 4", "turn 1 130 9"]
    assert "a step takes" in rows[3]


def test_json_gives_each_run_and_their_median(sluice):
    run = bench(sluice, {"--streams": 2, "--repeats": 4, "--prompt-tokens": 300}, "--json")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert (report["model"], report["random_weights"], report["routing"]) == ("synthetic:tiny", True, "synthetic")
    prefill, decode, turn = report["results"]
    assert (decode["streams"], decode["miss_rate"]) == (2, 0)
    assert decode["share_of_limit"] > 0
    assert prefill["computed_tokens"] == 300, "no run may find another's prompt cached"
    assert turn["computed_tokens"] == 9, "the new tokens alone"
    for result in report["results"]:
        assert len(result["runs"]) == 4
        assert result["tokens_per_second"] == statistics.median(result["runs"]) > 0


def test_a_prompt_beside_a_stream_and_replayed_agents(sluice, light_model):
    changes = {"--tests": "beside,agents", "--prompt-tokens": 600, "--history-tokens": 256, "--max-model-len": 16384}
    run = bench(sluice, changes, "--json", model=light_model)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["results"][0]["stream"]["tokens_per_second"] > 0
    main = [turn["cached_tokens"] for turn in report["agent_turns"] if turn["agent"] == 0]
    others = [turn["cached_tokens"] for turn in report["agent_turns"] if turn["agent"] != 0]
    assert main == [0, 256, 768, 1280]
    assert (sum(others[:3]), others[3:]) == (2 * 4096, [4608] * 3)


def test_conversations_compute_only_what_each_turn_adds(sluice, light_model):
    changes = {"--tests": "conversations", "--history-tokens": 256, "--turn-tokens": 120, "--reply-tokens": 8}
    run = bench(sluice, changes | {"--agents": "1,3", "--turns": 2}, "--json", model=light_model)
    assert run.returncode == 0, run.stderr
    one, three = json.loads(run.stdout)["results"]
    assert (one["streams"], three["streams"]) == (1, 3)
    assert one["computed_tokens"] == 2 * (8 + 120), "the last reply, and the new tokens"
    for result in one, three:
        assert min(result["turns_per_minute"], result["first_token_seconds"], result["reply_tokens_per_second"]) > 0


def test_images_are_encoded_afresh_in_every_run(sluice):
    run = bench(sluice, {"--tests": "vision", "--image-tokens": "12,35", "--repeats": 2}, "--json")
    assert run.returncode == 0, run.stderr
    small, large = json.loads(run.stdout)["results"]
    assert [(result["test"], result["computed_tokens"]) for result in (small, large)] == [
        ("vision", 12),
        ("vision", 35),
    ]
    assert 0 < large["seconds"] < large["first_token_seconds"]
    assert large["flops"] > small["flops"] * 35 / 12 > 0


@pytest.mark.parametrize(
    ("changes", "status", "complaint"),
    [
        ({"--streams": "1,0"}, 2, "--streams"),
        ({"--streams": 33}, 2, "--max-num-seqs 33"),
        ({"--repeats": 0}, 2, "--repeats"),
        ({"--prompt-tokens": "8k"}, 2, "--prompt-tokens"),
        ({"--tests": "prefil"}, 2, "--tests"),
        ({"--gpu-experts": 54}, 1, "--gpu-experts needs a GPU"),
        ({"--max-model-len": 40, "--tests": "prefill"}, 1, "window of 41 tokens"),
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
    run = bench(
        sluice,
        {
            "--max-model-len": None,
            "--host-memory": None,
            "--context-tokens": 10**6,
            "--streams": 256,
            "--max-num-seqs": 256,
        },
    )
    assert run.returncode == 1
    assert re.search("the cache holds|needs a window", run.stderr)  # the second where even one is too many


def test_results_that_cannot_be_written_are_a_failure(sluice):
    with open("/dev/full", "w") as full:
        run = bench(sluice, {}, stdout=full)
    assert run.returncode == 1
    assert "cannot write the results" in run.stderr


def test_a_prompt_that_reads_experts_from_files_gives_that_rate_beside_the_disks(sluice, synth):
    model = synth("--layers", "6", "--experts", "32", "--expert-width", "1024")
    flags = {"--tests": "prefill", "--max-model-len": 256, "--max-num-seqs": 1, "--threads": 2}
    results = {
        memory: json.loads(bench(sluice, flags | {"--host-memory": memory}, "--json", model=model).stdout)["results"][0]
        for memory in ("1G", "615M")
    }
    assert "disk" not in results["1G"]
    paged = results["615M"]
    expert_bytes = paged["disk"]["bytes_per_second"] * paged["seconds"] / paged["experts_from_disk"]
    assert expert_bytes == pytest.approx(3 * 256 * 1024 * 9 / 16, rel=0.01)
    assert paged["disk"]["ceiling_bytes_per_second"] > 0


def test_the_log_describes_a_drafted_run_as_the_table_does(sluice):
    run = bench(sluice, {"--tests": "decode", "--drafter": "dspark"})
    assert run.returncode == 0, run.stderr
    described = r"a step takes [\d.]+ ms|at the \w+ rates: [\d.]+ times plain"
    assert len(re.findall(described, run.stdout)) == 5
    assert re.findall(described, run.stderr) == re.findall(described, run.stdout)
