"""What one client's requests can do to a server and to other clients: memory, threads, caches and the log."""

import base64
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from chat_client import CHAT, USER
from media_client import asking, image_part, plain_png, video_part
from scripted import END
from server_memory import MIB, growth, resident, send
from watching import wait_until

PAGE = 128
SMALL = ["--device", "cpu", "--max-model-len", 2048, "--max-num-seqs", 2]


def test_keys_share_no_pages_before_or_after_a_restart(serve, light_model, tmp_path):
    (tmp_path / "keys").write_text("alice\nbob\ncarol\n")
    flags = [*SMALL, "--cache-dir", tmp_path / "cache"]
    keyed = [*flags, "--api-key-file", tmp_path / "keys"]

    def cached(server, key, prompt="PIN 1234 " * 40, **fields):
        status, answer = send(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **fields}, key)
        assert status == 200, answer
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serve(light_model, *keyed) as server:
        assert [cached(server, key) for key in ["alice", "bob", "alice", "bob"]] == [0, 0, 2 * PAGE, 2 * PAGE]
        assert cached(server, "carol", "PIN 1234 " * 20 + "PIN 0000 " * 20) == 0
    assert "diverges" not in server.log
    with serve(light_model, *keyed) as server:
        assert cached(server, "carol") == PAGE  # the start of her own prompt
        assert cached(server, "alice", cache_salt="bob") == 0
        assert cached(server, "alice") == 2 * PAGE
    with serve(light_model, *flags) as server:
        assert cached(server, None) == 0


@pytest.fixture(scope="module")
def server(serve, light_model):
    with serve(light_model, *SMALL, "--request-memory", "1G") as running:
        yield running


def warnings_after(server, requests):
    """The lines about unknown fields that these requests add to the log."""
    before = len(server.log)
    for path, body in requests:
        status, answer = send(server, path, body)
        assert status == 200, answer
    send(server, "/detokenize", {"tokens": []})
    wait_until(lambda: "POST /detokenize" in server.log[before:])
    return re.findall(r"the field '(.*)' of a .* is ignored(?:; did you mean (.*)\?)?", server.log[before:])


def test_a_misspelt_field_is_logged_once_with_the_nearest_name(server):
    chat = {"messages": [{**USER, "nmae": "Ann"}], "max_tokens": 1}
    requests = [
        (CHAT, {**chat, "max_token": 1, "respone_format": {}, "structured_outputs": {"regexp": "a"}, "zebra": 1}),
        ("/v1/completions", {"prompt": "A", "max_tokens": 1, "cache_slat": "s"}),
        ("/v1/responses", {"input": "A", "max_output_tokens": 1, "reasoning": {"efort": "low"}}),
        ("/v1/messages", {"messages": [USER], "max_tokens": 1, "thinking": {"type": "enabled", "budget_token": 1}}),
        ("/tokenize", {"prompt": "A", "return_token_str": True}),
    ]
    assert warnings_after(server, requests * 2) == [
        ("messages.nmae", "name"),
        ("max_token", "max_tokens"),
        ("respone_format", "response_format"),
        ("structured_outputs.regexp", "regex"),
        ("zebra", ""),
        ("cache_slat", "cache_salt"),
        ("reasoning.efort", "effort"),
        ("thinking.budget_token", "budget_tokens"),
        ("return_token_str", "return_token_strs"),
    ]


def test_what_agents_send_on_purpose_is_known(server):
    schema = {"type": "object", "properties": {"anything": {"type": "string"}}, "titel": "free"}
    cache = {"cache_control": {"type": "ephemeral"}}
    chat = {
        "messages": [USER, {"role": "assistant", "content": "A", "annotations": [], "refusal": None}, USER],
        "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": schema}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "strict": False, "schema": {}}},
        "chat_template_kwargs": {"own_variable": 1},
        "logit_bias": {"1": 1},
        "stream_options": {"include_obfuscation": False},
        "max_tokens": 1,
        "user": "u",
        "store": False,
    }
    claude_code = {
        "model": "claude",
        "system": [{"type": "text", "text": "S", **cache}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **cache}]}],
        "tools": [{"name": "f", "input_schema": schema}, {"type": "web_search_1", "name": "w", "max_uses": 8}],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "max_tokens": 1,
    }
    codex = {
        "input": [{"type": "message", "id": "m", "status": "completed", "role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "name": "f", "parameters": schema}, {"type": "web_search", "filters": {}}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {},
        "store": False,
        "max_output_tokens": 1,
    }
    requests = [(CHAT, chat), ("/v1/messages", claude_code), ("/v1/messages/count_tokens", claude_code)]
    assert warnings_after(server, [*requests, ("/v1/responses", codex), ("/v1/responses/input_tokens", codex)]) == []


def test_the_plan_has_the_requests_memory_and_admission_holds_to_it(serve, light_model):
    with serve(light_model, *SMALL, "--request-memory", "16M") as server:
        assert "requests in progress have 16.0 MiB of host memory" in server.log
        assert send(server, "/tokenize", {"prompt": "A", "user": "a " * 500_000})[0] == 200
        status, answer = send(server, "/tokenize", {"prompt": "A", "user": "a " * 1_000_000})
        assert (status, "--request-memory" in answer["error"]["message"]) == (413, True)


def statuses_and_growth(server, *requests):
    answers, peak = growth(server, *requests)
    return {status for status, _ in answers}, peak


@pytest.mark.uninstrumented
def test_choices_do_not_multiply_a_requests_memory(server):
    words = [base64.b64encode(os.urandom(186)).decode() for _ in range(1024)]
    body = {"prompt": ["A", "B"], "n": 128, "max_tokens": 1, "bad_words": words}
    statuses, peak = statuses_and_growth(server, ("/v1/completions", body))
    assert statuses == {200}
    assert peak < 60 * MIB  # a copy for each choice would be over 500


@pytest.mark.uninstrumented
def test_memory_goes_back_after_long_histories(server):
    before = resident(server, "VmRSS")
    statuses, peak = statuses_and_growth(server, *[("/tokenize", {"messages": [USER] * 30_000})] * 3)
    assert statuses == {200}
    assert resident(server, "VmRSS") - before < peak / 2


@pytest.mark.uninstrumented
def test_short_histories_leave_no_memory_with_each_thread(server):
    history = {"messages": [USER] * 2000}
    before = resident(server, "VmRSS")
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: send(server, "/tokenize", history)[0], range(32))) == {200}
    wait_until(lambda: resident(server, "VmRSS") - before < 24 * MIB, "the memory was kept")  # 16 threads would keep 80


@pytest.mark.uninstrumented
def test_memory_goes_back_after_a_request_that_is_refused_while_parsed(server):
    before = resident(server, "VmRSS")
    statuses, peak = statuses_and_growth(server, (CHAT, {"messages": [USER] * 400_000}))
    assert statuses == {400}
    wait_until(lambda: resident(server, "VmRSS") - before < peak / 4, "the memory was kept")


def test_images_and_text_are_answered_while_videos_are_held(scripted, tmp_path, monkeypatch):
    """Eight of these videos take every thread for videos, and all but 12 MB of their decoders' memory."""
    clip = tmp_path / "clip.mp4"
    source = ["-f", "lavfi", "-i", "color=s=1920x1440", "-frames:v", "1"]
    subprocess.run(["ffmpeg", "-v", "error", *source, clip], check=True)
    (tmp_path / "held").mkdir()
    (tmp_path / "ffmpeg").write_text(
        f"#!/bin/sh\ncd {tmp_path}\n: > held/$$\nwhile [ -d held ]; do sleep 0.1; done\nexit 1\n"
    )
    (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    server = scripted(window=65536, media={})
    with ThreadPoolExecutor(9) as pool:
        try:
            part = video_part(clip.read_bytes())
            videos = [pool.submit(send, server, CHAT, asking(part, cache_salt=str(salt))) for salt in range(9)]
            wait_until(lambda: len(os.listdir(tmp_path / "held")) == 8)
            for content in [image_part(plain_png("red", 1200, 1200), detail="low"), "Hi"]:
                server.reply(END)
                assert send(server, CHAT, asking(content))[0] == 200
            assert not any(video.done() for video in videos)
        finally:
            shutil.rmtree(tmp_path / "held")
