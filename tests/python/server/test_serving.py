"""Running the real program as a service: keys, defaults, the queue, metrics and the drain."""

import concurrent.futures
import contextlib
import http.client
import json
import signal
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from chat_client import CHAT, USER
from watching import wait_until

SMALL = ["synthetic:tiny", "--device", "cpu", "--max-model-len", 256]
COMPLETE = "/v1/completions"
ENDLESS = {"prompt": ["A"] * 64, "max_tokens": 10**6, "ignore_eos": True, "stream": True}


def connect(server):
    return contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60))


def ask(server, path, body=None, **headers):
    """The status, headers and text of the answer."""
    with connect(server) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def opens(server, key):
    spellings = [{"Authorization": f"Bearer {key}"}, {"x-api-key": key}]
    (status,) = {ask(server, "/v1/models", **headers)[0] for headers in spellings}
    return {200: True, 401: False}[status]


def metrics_of(server):
    """Each sample's value, by its name and any label of its own."""
    _, headers, text = ask(server, "/metrics")
    assert headers["Content-Type"].startswith("text/plain; version=0.0.4")
    values = {}
    for family in text_string_to_metric_families(text):
        assert family.type in {"counter", "gauge", "histogram"}
        for name, labels, value, *_ in family.samples:
            values["model_name"] = labels["model_name"]
            own = labels.get("finished_reason") or labels.get("le")
            values[f"{name}/{own}" if own else name] = value
    return values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_keys_come_from_flags_and_a_file_as_people_save_it(serve, tmp_path, monkeypatch, encoding):
    (tmp_path / "keys").write_bytes("first-key\r\n\r\n# Zoë's\r  second-key \r\nthird-key".encode(encoding))
    (tmp_path / "link").symlink_to("keys")
    monkeypatch.setenv("SLUICE_API_KEY", "overridden-key")
    flags = ["--api-key-file", tmp_path / "link", "--api-key", "fourth-key", "--api-key", "fifth-key"]
    with serve(*flags, *SMALL) as server:
        assert all(opens(server, f"{place}-key") for place in ["first", "second", "third", "fourth", "fifth"])
        assert not any(opens(server, key) for key in ["", "#", "overridden-key"])
        assert ask(server, "/metrics")[0] == 200
    assert "-key" not in server.log


def test_a_key_file_in_utf_16_is_refused_with_its_cause(sluice, tmp_path):
    (tmp_path / "keys").write_text("a-key", encoding="utf-16")
    command = [sluice, "serve", "--port", "0", "--api-key-file", tmp_path / "keys"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert "keys is not UTF-8 text; if it is UTF-16" in run.stderr


def test_keys_come_from_the_environment(serve, monkeypatch):
    monkeypatch.setenv("SLUICE_API_KEY", "one\ntwo\n")
    with serve(*SMALL) as server:
        assert [opens(server, key) for key in ["one", "two", "three"]] == [True, True, False]


@pytest.mark.parametrize(
    ("flags", "text", "complaint"),
    [
        (["--api-key-file", "/dev/stdin"], "# none yet\n", "/dev/stdin holds no key"),
        (["--api-key-file", "/dev/stdin"], "good\nprivate words\n", "/dev/stdin, line 2: a key must be"),
        (["--api-key-file", "no-such-file"], "", "no-such-file: No such file"),
        ([], "", "SLUICE_API_KEY holds no key"),
    ],
)
def test_a_source_without_a_good_key_never_leaves_the_server_open(sluice, monkeypatch, flags, text, complaint):
    monkeypatch.setenv("SLUICE_API_KEY", "")
    run = subprocess.run(
        [sluice, "serve", "--port", "0", *flags], input=text, capture_output=True, text=True, timeout=60
    )
    assert run.returncode == 1
    assert complaint in run.stderr
    assert "listening" not in run.stderr
    assert "private" not in run.stderr


@pytest.mark.parametrize("origins", ["*", "http://a.test,http://b.test:3000", '["http://b.test:3000"]'])
def test_origins_are_a_list_in_either_spelling(serve, origins):
    with serve(*SMALL, "--allowed-origins", origins) as server:
        _, headers, _ = ask(server, "/v1/models", Origin="http://b.test:3000")
    assert headers["Access-Control-Allow-Origin"] == "http://b.test:3000"


def test_the_servers_defaults_yield_to_a_request(serve):
    def prompt_of(**request):
        tokens = server.post("/tokenize", {"messages": [USER], **request})["tokens"]
        return server.post("/detokenize", {"tokens": tokens})["prompt"]

    flags = ["--default-reasoning-effort", "max", "--default-chat-template-kwargs", '{"thinking_mode": "enabled"}']
    with serve(*SMALL, *flags) as server:
        assert "<effort>max</effort>" in prompt_of()
        assert prompt_of().endswith("<mm:think>")
        assert "<effort>low</effort>" in prompt_of(reasoning_effort="low")
        assert prompt_of(thinking={"type": "adaptive"}).endswith("ai\n")
        assert "<effort>" not in prompt_of(reasoning_effort="none")


def test_metrics_count_what_was_served(serve):
    name = 'a "model"\\n\n'
    with serve(*SMALL, "--served-model-name", name) as server:
        usages = [
            server.post(path, {"max_tokens": 5, "ignore_eos": True, **request})["usage"]
            for path, request in [(CHAT, {"messages": [USER]}), (COMPLETE, {"prompt": ["AB", "C"]})]
        ]
        server.post(COMPLETE, {"prompt": "A", "temperature": 0, "stop_regex": "(?s).", "max_tokens": 99})
        wait_until(lambda: metrics_of(server)["vllm:num_requests_running"] == 0, seconds=60)
        metrics = metrics_of(server)
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages) + 1
    expected = {
        "model_name": name,
        "vllm:prompt_tokens_total": prompt_tokens,
        "vllm:prefix_cache_queries_total": prompt_tokens,
        "vllm:request_prompt_tokens_sum": prompt_tokens,
        "vllm:request_prompt_tokens_bucket/1.0": 2,
        "vllm:request_prompt_tokens_bucket/2.0": 3,
        "vllm:request_success_total/length": 3,
        "vllm:request_success_total/stop": 1,
        "vllm:request_success_total/abort": 0,
        "vllm:generation_tokens_total": metrics["vllm:request_generation_tokens_sum"],
        "vllm:inter_token_latency_seconds_count": metrics["vllm:generation_tokens_total"] - 4,
        "vllm:time_to_first_token_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_bucket/+Inf": 4,
        "vllm:request_queue_time_seconds_count": 4,
        "vllm:request_max_num_generation_tokens_count": 3,
        "vllm:request_max_num_generation_tokens_sum": metrics["vllm:generation_tokens_total"] - 5,
        "vllm:request_inference_time_seconds_sum": pytest.approx(
            metrics["vllm:request_prefill_time_seconds_sum"] + metrics["vllm:request_decode_time_seconds_sum"]
        ),
        "vllm:num_requests_waiting": 0,
        "vllm:num_preemptions_total": 0,
    }
    assert {key: metrics[key] for key in expected} == expected
    assert metrics["vllm:generation_tokens_total"] > 15
    assert {"vllm:kv_cache_usage_perc", "sluice:expert_hits_total", "sluice:expert_misses_total"} <= set(metrics)


def test_a_full_queue_refuses_until_its_client_vanishes(serve):
    with serve(
        "synthetic:tiny", "--device", "cpu", "--max-model-len", 8192, "--max-num-seqs", 1, "--max-queued-requests", 2
    ) as server:
        with connect(server) as holder:
            holder.request("POST", COMPLETE, json.dumps(ENDLESS))
            with holder.getresponse() as stream:
                assert stream.readline().startswith(b"data: ")
                status, headers, text = ask(server, CHAT, {"messages": [USER]})
                assert (status, headers["Retry-After"], json.loads(text)["error"]["code"]) == (429, "5", "queue_full")
                wait_until(lambda: metrics_of(server)["vllm:num_requests_running"] == 1, seconds=60)
                assert metrics_of(server)["vllm:num_requests_waiting"] > 2
        wait_until(lambda: metrics_of(server)["vllm:request_success_total/abort"] > 2, seconds=60)
        server.post(CHAT, {"messages": [USER], "max_tokens": 1})


@contextlib.contextmanager
def draining(serve, seconds):
    """A server that has had SIGTERM, and a request that it admitted before. `finish()` sends that request's body."""
    body = json.dumps({"prompt": "A", "max_tokens": 8, "ignore_eos": True}).encode()
    with serve(*SMALL, "--shutdown-timeout", seconds) as server, connect(server) as connection:
        wait_until(lambda: "GET /health" in server.log, seconds=60)  # or the drain may count that request too
        connection.request("POST", COMPLETE, headers={"Content-Length": len(body), "Expect": "100-continue"})
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in server.log, seconds=60)

        def finish():
            connection.send(body)
            return json.load(connection.getresponse())

        yield server, finish


def test_a_drain_finishes_old_work_and_refuses_new(serve):
    with draining(serve, 600) as (server, finish):
        assert ask(server, "/health")[0] == ask(server, CHAT, {"messages": [USER]})[0] == 503
        assert finish()["usage"]["completion_tokens"] == 8
        assert server.process.wait(30) == 0


def test_a_drain_ends_at_its_time(serve):
    with draining(serve, 0) as (server, _):
        assert server.process.wait(30) == 0
        assert "did not finish in time (1)" in server.log


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_stops_at_once(serve, second):
    with draining(serve, 600) as (server, _):
        server.process.send_signal(second)
        assert server.process.wait(30) == 130


def test_a_long_prompt_is_scored_beside_sixteen_replies_with_top_logprobs(serve, light_model, device):
    def reply(seed):
        request = {"messages": [USER], "seed": seed, "max_tokens": 24, "ignore_eos": True}
        return server.post(CHAT, request | {"logprobs": True, "top_logprobs": 20})["choices"][0]["logprobs"]["content"]

    prompt = [position * 7 % 256 for position in range(12_000)]
    with (
        serve(light_model, "--device", device, "--max-model-len", 16_384) as server,
        concurrent.futures.ThreadPoolExecutor(17) as pool,
    ):
        scoring = pool.submit(server.post, COMPLETE, {"prompt": prompt, "prompt_logprobs": 5, "max_tokens": 1})
        wait_until(lambda: scoring.done() or metrics_of(server)["vllm:num_requests_running"] > 0, seconds=60)
        replies = list(pool.map(reply, range(16)))
        first, *scores = scoring.result()["choices"][0]["prompt_logprobs"]
        assert replies[3] == reply(3)
    assert first is None
    assert all(str(token) in score and len(score) >= 5 for token, score in zip(prompt[1:], scores, strict=True))
    assert [[len(token["top_logprobs"]) for token in tokens] for tokens in replies] == [[20] * 24] * 16
