"""The prefix cache and the scheduler, through the real server."""

import json
import os
import resource
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import ServerExitedError
from short_memory import TOO_FEW_MIB, needed_mib
from watching import status_field, wait_until

PAGE = 128
SMALL = ["--max-model-len", 2560, "--max-num-seqs", 4]
FROM_DISK, TO_DISK = "sluice:cache_pages_from_disk_total", "sluice:cache_pages_to_disk_total"
COMPUTED, FAILURES = "sluice:prompt_tokens_computed_total", "sluice:cache_disk_failures_total"


@pytest.fixture(scope="module")
def folder(synth):
    return synth("--layers", 2, "--kv-heads", 1)


@pytest.fixture(scope="module")
def server(serve, light_model, device):
    """Its passes are large enough to prepare a turn in one."""
    limits = ["--max-model-len", 24000, "--max-num-seqs", 4, "--max-num-batched-tokens", 2048]
    with serve(light_model, "--device", device, *limits) as running:
        yield running


@pytest.fixture(scope="module")
def sixteen_block_server(serve, folder, device):
    """Its model attends to as many blocks as the release."""
    with serve(folder, "--device", device, *SMALL) as running:
        yield running


def prompt(size, seed=0):
    return [(seed + index * index * 7 + index // 50) % 250 for index in range(size)]


def complete(server, size=2200, seed=0, **fields):
    """The choices, which hold each token's log-probability in full, and the number of cached tokens."""
    body = {"prompt": prompt(size, seed), "max_tokens": 8, "seed": 5, "logprobs": 2, "ignore_eos": True, **fields}
    answer = server.post("/v1/completions", body)
    return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_resumed_and_concurrent_equal_fresh_and_alone(sixteen_block_server, temperature):
    server = sixteen_block_server

    def send(size, salt):
        return complete(server, size, temperature=temperature, cache_salt=f"{temperature} {salt}")

    sizes = [2200, 2300, 300]
    fresh, cached = zip(*(send(size, size) for size in sizes), strict=True)
    assert cached == (0, 0, 0)
    assert send(2200, 2200) == (fresh[0], 17 * PAGE)

    computed, hits = server.metric(COMPUTED), server.metric("vllm:prefix_cache_hits_total")
    with ThreadPoolExecutor() as pool:
        together, cached = zip(*pool.map(send, sizes, ["together"] * 3), strict=True)
    assert together == fresh
    assert sum(cached) == 19 * PAGE
    assert server.metric(COMPUTED) - computed == sum(sizes) - sum(cached)
    assert server.metric("vllm:prefix_cache_hits_total") - hits == sum(cached)


def test_many_choices_read_their_prompt_once(server):
    computed = server.metric(COMPUTED)
    choices, _ = complete(server, 4 * PAGE + 1, seed=1, n=64, max_tokens=2)
    assert server.metric(COMPUTED) - computed == 4 * PAGE + 64
    (alone,), _ = complete(server, 4 * PAGE + 1, seed=1, max_tokens=2, cache_salt="alone")
    assert (len(choices), choices[0]) == (64, alone)


@pytest.mark.parametrize("temperature", [0, 1])
def test_paused_equals_unpaused_in_a_pool_that_one_request_fills(serve, folder, device, temperature):
    body = {"prompt": prompt(2100), "max_tokens": 460, "seed": 3, "logprobs": 1, "ignore_eos": True, "stream": True}

    def stream(server, meanwhile):
        data = json.dumps({**body, "temperature": temperature}).encode()
        with urllib.request.urlopen(server.url + "/v1/completions", data, timeout=600) as response:
            lines = (line for line in response if line.startswith(b"data: {"))
            first = next(lines)
            meanwhile()
            chunks = [json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"] for line in [first, *lines]]
        return [
            pair for chunk in chunks if chunk for pair in zip(chunk["tokens"], chunk["token_logprobs"], strict=True)
        ]

    with serve(folder, "--device", device, "--max-model-len", 2560, "--max-num-seqs", 1) as server:
        unpaused = stream(server, lambda: None)
        assert len(unpaused) == 460
        # The reply races the interruption, and on a GPU it may win.
        for attempt in range(1, 20):
            assert stream(server, lambda seed=attempt: complete(server, 900, seed, priority=-1)) == unpaused
            if server.metric("vllm:num_preemptions_total") > 0:
                break
        assert server.metric("vllm:num_preemptions_total") > 0
        assert (server.metric("sluice:cache_pages_from_host_total") > 0) == (device != "cpu")


def test_a_restart_resumes_from_the_disk_only_with_the_same_arithmetic(serve, synth, folder, device, tmp_path):
    flags = ["--device", device, *SMALL, "--cache-dir", tmp_path / "cache"]
    with serve(folder, *flags) as first:
        sampled, _ = complete(first)
        greedy, _ = complete(first, 2250, temperature=0, cache_salt="other")
        with pytest.raises(ServerExitedError, match="another server is using it"), serve(folder, *flags):
            pass

    moved = shutil.copytree(folder, tmp_path / "moved")
    with serve(moved, *flags, "--threads", 3, "--max-num-batched-tokens", 100) as second:
        assert complete(second) == (sampled, 17 * PAGE)
        assert complete(second, 2250, temperature=0, cache_salt="other") == (greedy, 17 * PAGE)
        assert (second.metric(FROM_DISK), second.metric(TO_DISK)) == (34, 0)

    retrained = synth("--layers", 2, "--kv-heads", 1, "--seed", 1)
    for shard in moved.glob("*.safetensors"):
        shutil.copystat(shard, retrained / shard.name)
        with shard.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\1")
    for other in [[retrained], [moved], [folder, "--kv-cache-dtype", "fp8"]]:
        with serve(*other, *flags) as stranger:
            assert complete(stranger, 300)[1] == 0
            assert stranger.metric(FAILURES) == 0


def test_a_kill_a_full_disk_and_damage_cost_only_a_recomputation(serve, folder, tmp_path):
    flags = [folder, "--device", "cpu", *SMALL, "--cache-dir", tmp_path]
    records = tmp_path / "records"
    with serve(*flags) as full:
        resource.prlimit(full.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        expected, _ = complete(full)
        wait_until(lambda: full.metric(FAILURES) == 17)
        assert complete(full) == (expected, 17 * PAGE)
        full.wait_for_log("cannot write to the cache")
        assert not any(records.iterdir())

    def stopped_in_a_write():
        if not any(records.glob("*.draft")):
            return False
        killed.process.send_signal(signal.SIGSTOP)
        os.waitpid(killed.process.pid, os.WUNTRACED)
        if any(records.glob("*.draft")):
            return True
        killed.process.send_signal(signal.SIGCONT)
        return False

    with serve(*flags) as killed, ThreadPoolExecutor() as pool:
        complete(killed, 1100)
        wait_until(lambda: killed.metric(TO_DISK) == 8)
        first_pages = sorted(records.iterdir())
        traffic = pool.submit(lambda: [complete(killed, 2200, seed) for seed in range(200)])
        while not stopped_in_a_write():
            assert not traffic.done()
        killed.process.kill()

    os.truncate(first_pages[0], 5000)
    shutil.copy(first_pages[1], first_pages[2])
    first_pages[3].write_bytes(os.urandom(first_pages[3].stat().st_size))
    with serve(*flags) as restarted:
        assert not any(records.glob("*.draft"))
        choices, cached = complete(restarted)
        assert choices == expected
        assert 5 * PAGE <= cached <= 14 * PAGE
        assert restarted.metric(FAILURES) == 3


def test_the_folder_keeps_to_its_size(serve, folder, tmp_path):
    with serve(folder, "--device", "cpu", *SMALL, "--cache-dir", tmp_path, "--cache-dir-size", "2M") as server:
        complete(server)
        wait_until(lambda: server.metric(TO_DISK) == 17)
    assert 2**20 < sum(file.stat().st_size for file in (tmp_path / "records").iterdir()) <= 2 * 2**20


def test_pitfall_9_the_hit_reaches_into_the_previous_reply(server):
    question = {"role": "user", "content": "Why is the sky blue? " * 20}
    request = {"messages": [question], "seed": 1, "chat_template_kwargs": {"thinking_mode": "enabled"}}
    computed = server.metric(COMPUTED)
    first = server.post("/v1/chat/completions", {**request, "max_tokens": 400, "ignore_eos": True})
    reasoning, content = (first["choices"][0]["message"][field] for field in ["reasoning_content", "content"])
    size = first["usage"]["prompt_tokens"]
    assert reasoning
    wait_until(lambda: server.metric(COMPUTED) - computed > size)

    details = [{"type": "reasoning.text", "text": reasoning}]
    for field in [{"reasoning_content": reasoning}, {"reasoning": reasoning}, {"reasoning_details": details}]:
        request["messages"] = [
            question,
            {"role": "assistant", "content": content, **field},
            {"role": "user", "content": "Go"},
        ]
        usage = server.post("/v1/chat/completions", {**request, "max_tokens": 1})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > max(size + PAGE, usage["prompt_tokens"] - PAGE - 30)


def test_pitfall_10_a_changing_header_does_not_defeat_the_cache(server):
    def send(first_block):
        system = [{"type": "text", "text": text} for text in (first_block, "0123456789" * 2000)]
        body = {"max_tokens": 1, "system": system, "messages": [{"role": "user", "content": "Hi"}]}
        usage = server.post("/v1/messages", body)["usage"]
        return usage["cache_read_input_tokens"], usage["input_tokens"]

    assert send("x-anthropic-billing-header: cch=1a;")[1] > 20000 - PAGE
    cached, computed = send("x-anthropic-billing-header: cch=2b;")
    assert cached > 20000 - PAGE
    assert computed <= PAGE


def test_the_log_says_where_a_prompt_diverged(server):
    changed = prompt(700, 9)
    changed[333] += 1
    complete(server, 600, 9)
    assert complete(server, prompt=changed)[1] == 2 * PAGE
    server.wait_for_log("a prompt of 700 tokens diverges at token 333 from the closest earlier one, of 600")


def peak_mib(server):
    return status_field(server, "VmHWM") / 1024


def test_pitfall_15_a_prompt_that_fills_the_window_stays_within_the_plan(serve, light_model, device):
    window = 16384
    flags = [light_model, "--device", device, "--max-model-len", window, "--max-num-batched-tokens", 1024]
    flags += ["--max-num-seqs", 2, "--low-vram", "off", "--host-memory" if device == "cpu" else "--gpu-memory"]
    with pytest.raises(ServerExitedError) as refusal, serve(*flags, f"{TOO_FEW_MIB}M"):
        pass
    needed = needed_mib(str(refusal.value))
    with pytest.raises(ServerExitedError, match="lower --max-model-len"), serve(*flags, f"{needed - 1}M"):
        pass
    with serve(*flags, f"{needed + 0.1}M") as server:
        loaded = peak_mib(server)
        (choice,), _ = complete(server, window - 1)
        assert (choice["finish_reason"], len(choice["logprobs"]["tokens"])) == ("length", 1)
        if device == "cpu":
            assert peak_mib(server) - loaded < needed - 512, "the plan's 512 MiB of headroom are not for this"
