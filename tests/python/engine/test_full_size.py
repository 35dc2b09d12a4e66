"""What only the release's sizes can show. `tools/gpu-tests --full-size` runs these on an H200 with 128 GiB of RAM.

The small cases take the same steps on the CPU, so that they still work when such a machine is at hand.
"""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from admin import admin_flags, ask
from short_memory import OFFLOADED_MODEL, offloading_flags
from text_probe import unpack_real_tokenizer
from watching import wait_until

SLICE = ["--layers", 14, "--hidden", 6144, "--kv-heads", 4, "--experts", 128, "--expert-width", 3072]
KEYS = ["first-secret", "second-secret"]

only_full_size = pytest.mark.parametrize("full", [pytest.param(True, marks=pytest.mark.full_size)], indirect=True)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.full_size)], ids=["small", "full"])
def full(request):
    if request.param and request.config.option.markexpr != "full_size":
        pytest.skip("only tools/gpu-tests --full-size runs it")
    return request.param


def on_device(full):
    return ["--device", "cuda" if full else "cpu"]


def complete(server, prompt, max_tokens, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 1, "logprobs": 1, "ignore_eos": True} | fields
    scores = server.post("/v1/completions", body)["choices"][0]["logprobs"]
    return list(zip(scores["tokens"], scores["token_logprobs"], strict=True))


def random_prompt(tokens):
    return random.Random(tokens).choices(range(250), k=tokens)


@pytest.fixture
def model_on_disk(full, synth, real_dir, tmp_path):
    tokenizer = unpack_real_tokenizer(real_dir, tmp_path / "tokenizer.json")
    template = real_dir / "MiniMax-M3.1-Flash/chat_template.jinja"
    folder = synth(*(SLICE if full else OFFLOADED_MODEL), "--tokenizer", tokenizer, "--chat-template", template)
    yield folder
    shutil.rmtree(folder)  # pytest would keep the slice's 56 GiB


def ask_openai(server, key, messages):
    """The reply and the cached tokens. The rate is printed, for `pytest -rP`."""
    with openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0) as client:
        request = {"model": "model", "messages": messages, "max_tokens": 256, "seed": 1, "logprobs": True}
        stream = client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
        )
        *chunks, (last, end) = [(chunk, time.monotonic()) for chunk in stream]
    scored = [(chunk.choices[0].logprobs.content, at) for chunk, at in chunks if chunk.choices[0].logprobs]
    print(f"{last.usage.completion_tokens / (end - scored[0][1]):.1f} tokens a second")
    return [score for scores, _ in scored for score in scores], last.usage.prompt_tokens_details.cached_tokens


def ask_anthropic(server, key, messages):
    with anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0) as client:
        reply = client.messages.create(model="model", messages=messages, max_tokens=32, extra_body={"seed": 1})
    return reply.content, reply.usage.cache_read_input_tokens


def test_offloaded_experts_serve_both_clients_under_two_keys_through_a_restart(
    full, serve, sluice, model_on_disk, tmp_path
):
    (tmp_path / "keys").write_text("\n".join(KEYS))
    flags = [model_on_disk, "--max-model-len", 8192 if full else 1024]
    flags += ["--gpu-memory", "31G", "--host-memory", "60G"] if full else offloading_flags(sluice, "cpu", *flags)
    flags += [*on_device(full), "--api-key-file", tmp_path / "keys", "--cache-dir", tmp_path / "cache"]

    def ask_both(server, key):
        text = json.dumps(random_prompt(1500 if full else 60))
        answers = [
            client(server, key, [{"role": "user", "content": f"{name}: {text}"}])
            for name, client in [("OpenAI", ask_openai), ("Anthropic", ask_anthropic)]
        ]
        return [reply for reply, _ in answers], [cached for _, cached in answers]

    with serve(*flags) as server:
        replies, cached = ask_both(server, KEYS[0])
        assert all(replies)
        assert cached[0] == 0
        assert ask_both(server, KEYS[1]) == (replies, cached)
        assert server.metric("sluice:expert_misses_total") > 0
    with serve(*flags) as server:
        restarted, cached_on_disk = ask_both(server, KEYS[0])
        assert restarted == replies
        assert all(after > before for after, before in zip(cached_on_disk, cached, strict=True))


def test_a_step_of_every_row_count_fits_and_gives_the_same_bits(full, serve, tmp_path):
    """All the requests begin in one batch, and one ends in each step. One token is drawn, so few experts are missed."""
    rows = 256 if full else 12
    flags = ["synthetic:full" if full else "synthetic:tiny", "--max-num-seqs", rows, "--max-model-len", 1024]
    with serve(*flags, *on_device(full), *admin_flags(tmp_path)) as server, ThreadPoolExecutor(rows) as pool:

        def reply(tokens):
            return complete(server, [1], tokens, logit_bias={1: 100})

        alone = reply(rows + 1)
        steps_alone = server.metric("vllm:iteration_tokens_total_count")
        ask(server, "/pause")
        running = [pool.submit(reply, row + 2) for row in range(rows)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == rows)
        ask(server, "/resume")
        assert [each.result() for each in running] == [alone[: row + 2] for row in range(rows)]
        assert server.metric("vllm:iteration_tokens_total_count") - steps_alone == 1 + rows
    assert all(score < 0 for _, score in alone), "the scores must be the model's own, and not the biased ones"


def test_a_model_with_an_adapter_wakes_with_the_same_bits(full, serve, tmp_path):
    flags = ["synthetic:slice" if full else "synthetic:tiny", "--max-model-len", 1024, *on_device(full)]
    with serve(*flags, *admin_flags(tmp_path), "--lora-modules", "tuned=synthetic:32") as server:

        def replies():
            return [complete(server, random_prompt(200), 32, **fields) for fields in ({}, {"model": "tuned"})]

        base, tuned = replies()
        assert tuned != base
        ask(server, "/sleep")
        ask(server, "/wake_up")
        assert replies() == [base, tuned]


@only_full_size
def test_a_small_gpu_gives_a_long_conversation_the_bits_of_a_large_one(full, serve):
    flags = ["synthetic:narrow", "--portable-kernels", *on_device(full)]
    windows = {"23G": 131072, "15G": 32768}

    def reply(server, window):
        return complete(server, random_prompt(window - 64), 32)

    with serve(*flags, "--max-model-len", max(windows.values())) as server:
        assert "low VRAM" not in server.log
        expected = {window: reply(server, window) for window in windows.values()}
    for memory, window in windows.items():
        with serve(*flags, "--gpu-memory", memory) as server:
            assert "low VRAM: host memory" in server.log
            assert reply(server, window) == expected[window]
