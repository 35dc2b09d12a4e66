"""What trainers call, but for adapters: token-in generation, its scores, masks and routes, and pausing."""

import base64
import io
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from admin import KEY, ask, call
from conftest import ROOT
from ranks import layout
from reference.model import load_model
from watching import wait_until

POCKET = ROOT / "models/pocket"
GENERATE = "/inference/v1/generate"
PROMPT = random.Random(1).choices(range(500), k=200)
ADMIN = ["--enable-admin-routes", "--admin-key", KEY, "--language-model-only", "--max-model-len", 8192]
TRAINING = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask", "--enable-return-routed-experts"]


@pytest.fixture(scope="module")
def server(serve, device):
    with serve("--device", device, *ADMIN, *TRAINING, "--draft-depth", 3) as running:
        yield running


def generate(server, prompt=PROMPT, fields=None, **sampling):
    sampling = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "temperature": 1, "top_p": 1, "logprobs": 5} | sampling
    return ask(server, GENERATE, {"token_ids": prompt, "sampling_params": sampling} | (fields or {}))


def routes_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def sum_prompt(server):
    return server.post("/tokenize", {"messages": [{"role": "user", "content": "What is 47 + 38?"}]})["tokens"]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.7, "top_k": 12},
        {"temperature": 2, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 20, "min_p": 0.1},
        {"temperature": 2, "top_k": 6, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_processed_scores_and_masks_follow_from_the_unfiltered_scores(server, sampling):
    """With only twenty tokens allowed, the alternatives are the whole distribution."""
    allowed = list(range(100, 120))
    (choice,) = generate(server, allowed_token_ids=allowed, max_tokens=1, logprobs=20, **sampling)["choices"]
    (plain,) = generate(
        server,
        allowed_token_ids=allowed,
        max_tokens=1,
        logprobs=20,
        repetition_penalty=sampling.get("repetition_penalty", 1),
    )["choices"]
    top = plain["logprobs"]["content"][0]["top_logprobs"]
    assert plain["sampling_mask"] is None
    assert sorted(entry["token_id"] for entry in top) == allowed

    kept = (torch.tensor([entry["logprob"] for entry in top], dtype=torch.float64) / sampling["temperature"])[
        : sampling["top_k"]
    ].softmax(0)
    kept = kept[(kept.cumsum(0) - kept < sampling.get("top_p", 2)) & (kept >= sampling.get("min_p", 0) * kept[0])]
    expected = {entry["token_id"]: math.log(share) for entry, share in zip(top, kept / kept.sum(), strict=False)}
    (scored,) = choice["logprobs"]["content"]
    assert 1 < len(expected) < len(allowed)
    assert choice["sampling_mask"] == [sorted(expected)]
    assert {entry["token_id"]: entry["logprob"] for entry in scored["top_logprobs"]} == pytest.approx(
        expected, abs=1e-4
    )
    assert scored["logprob"] == pytest.approx(expected[scored["token_id"]], abs=1e-4)
    assert scored["rank"] == list(expected).index(scored["token_id"]) + 1


def test_with_nothing_to_process_the_scores_and_tokens_are_a_plain_servers(server, serve, device):
    body = {
        "prompt": PROMPT,
        "max_tokens": 12,
        "ignore_eos": True,
        "seed": 1,
        "top_p": 1,
        "logprobs": 0,
        "return_token_ids": True,
    }
    with serve("--device", device, "--language-model-only", "--max-model-len", 8192) as plain:
        (raw,) = plain.post("/v1/completions", body | {"temperature": 1})["choices"]
    assert "routed_experts" not in raw
    (choice,) = generate(server)["choices"]
    assert choice["token_ids"] == raw["token_ids"]
    # Raw scores leave a share to the one id that has no text, which is never drawn.
    textless = generate(server, [*PROMPT, 1023], max_tokens=0, prompt_logprobs=0)["prompt_logprobs"][-1]["1023"]
    expected = raw["logprobs"]["token_logprobs"][0] - math.log1p(-math.exp(textless["logprob"]))
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=1e-5)


def test_scores_masks_and_routes_are_the_same_with_drafts(server):
    sampling = {"max_tokens": 30, "top_p": 0.999, "temperature": 1.3, "n": 2}
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    drafted = generate(server, sum_prompt(server), **sampling)["choices"]
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted
    assert drafted == generate(server, sum_prompt(server), draft=False, **sampling)["choices"]
    for choice in drafted:
        assert all(token in mask for token, mask in zip(choice["token_ids"], choice["sampling_mask"], strict=True))


def test_a_stream_has_the_same_tokens_and_masks_and_ends_with_the_routes(server):
    sampling = {"top_k": 4, "n": 2, "routed_experts_prompt_start": 150}
    events = generate(server, fields={"stream": True, "request_id": "mine"}, **sampling).split("data: ")[1:]
    chunks = [json.loads(event) for event in events[:-1]]
    assert ({chunk["request_id"] for chunk in chunks}, events[-1].strip()) == ({"mine"}, "[DONE]")
    for whole in generate(server, **sampling)["choices"]:
        parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == whole["index"]]
        for key in ("token_ids", "sampling_mask"):
            assert [item for part in parts for item in part[key]] == whole[key]
        assert [part.get("routed_experts") for part in parts] == [None] * (len(parts) - 1) + [whole["routed_experts"]]


def transformers_picks(tokens):
    model, picks = load_model(POCKET, torch.float32), []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: picks.append(inputs[1]))
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return torch.stack(picks, 1).numpy()


def assert_routes_as_transformers_does(choice):
    routes = routes_of(choice)
    assert routes.shape == (len(PROMPT) + len(choice["token_ids"]) - 1, 4, 2)
    assert not routes[:, 0].any()
    same = (np.sort(routes[:, 1:]) == np.sort(transformers_picks(PROMPT + choice["token_ids"][:-1]))).all(-1)
    # Rounding flips a close choice now and then.
    assert min(same[: len(PROMPT)].mean(), same[len(PROMPT) :].mean()) > 0.9


def test_routed_experts_are_the_routers_picks_for_every_token_that_was_read(server):
    (choice,) = generate(server, max_tokens=40)["choices"]
    assert_routes_as_transformers_does(choice)
    routes = routes_of(choice)
    for start, cached in [(150, 0), (150, 128), (210, 128), (500, 128)]:
        answer = generate(server, fields={"cache_salt": "routes"}, max_tokens=40, routed_experts_prompt_start=start)
        assert np.array_equal(routes_of(answer["choices"][0]), routes[start:])
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached

    body = {"prompt": sum_prompt(server), "max_tokens": 40, "temperature": 0, "return_token_ids": True}
    whole, stopped = (server.post("/v1/completions", body | more)["choices"][0] for more in ({}, {"stop": "77"}))
    assert len(stopped["token_ids"]) < len(whole["token_ids"])
    assert np.array_equal(routes_of(stopped), routes_of(whole)[: len(body["prompt"]) + len(stopped["token_ids"]) - 1])


def test_a_chat_has_the_routes_of_its_tokens(server):
    body = {"messages": [{"role": "user", "content": "What is 47 + 38?"}], "max_tokens": 12, "temperature": 0}
    (expected,) = generate(server, sum_prompt(server), temperature=0)["choices"]
    (choice,) = server.post("/v1/chat/completions", body | {"logprobs": True, "routed_experts_prompt_start": 2})[
        "choices"
    ]
    assert len(choice["logprobs"]["content"]) == 12
    assert np.array_equal(routes_of(choice), routes_of(expected)[2:])


@pytest.mark.parametrize("pipeline", [1, 2])
def test_routed_experts_count_all_the_experts_and_layers_where_ranks_divide_them(serve, pipeline):
    with serve("--device", "cpu", *ADMIN, *TRAINING, *layout(tensor=2, pipeline=pipeline, experts=True)) as server:
        assert_routes_as_transformers_does(generate(server, max_tokens=40)["choices"][0])
        assert ask(server, "/get_world_size", method="GET") == {"world_size": 2 * pipeline}


def test_pipeline_stages_give_a_lone_ranks_routes(serve):
    """Two prompts of several chunks share their batches, and then their steps with drafts."""
    answers = []
    for stages in (1, 3):
        with serve("--device", "cpu", *ADMIN, *TRAINING, "--draft-depth", 3, *layout(pipeline=stages)) as server:
            body = {"prompt": [PROMPT * 3, sum_prompt(server)], "max_tokens": 20, "temperature": 0}
            answers.append([choice["routed_experts"] for choice in server.post("/v1/completions", body)["choices"]])
    assert answers[0] == answers[1]


def start_long_replies(server, pool, *ids, tokens=7000):
    replies = [pool.submit(generate, server, fields={"request_id": name}, max_tokens=tokens) for name in ids]
    before = server.metric("vllm:generation_tokens_total")
    wait_until(lambda: server.metric("vllm:num_requests_running") == len(ids))
    wait_until(lambda: server.metric("vllm:generation_tokens_total") > before + 4 * len(ids))
    return replies


def test_an_aborted_request_keeps_its_tokens_and_the_others_go_on(server):
    with ThreadPoolExecutor(3) as pool:
        first, second = start_long_replies(server, pool, "first", "second")
        assert ask(server, "/abort_requests", {"request_ids": ["first", "unknown"]}) == {
            "status": "aborted",
            "aborted": 1,
        }
        (choice,) = first.result()["choices"]
        assert not second.done()
        assert ask(server, "/pause") == {"status": "paused"}
        assert second.result()["choices"][0]["finish_reason"] == "abort"

        held = pool.submit(
            server.post, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "request_id": "x"}
        )
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        assert ask(server, "/is_paused", method="GET") == {"is_paused": True}
        assert ask(server, "/abort_requests", {"request_ids": ["x"]})["aborted"] == 1
        assert held.result()["choices"][0]["finish_reason"] == "abort"
    assert ask(server, "/resume") == {"status": "resumed"}
    (expected,) = generate(server, max_tokens=len(choice["token_ids"]))["choices"]
    assert choice == expected | {"finish_reason": "abort"}


def test_a_pause_can_wait_for_the_requests_in_progress(server):
    with ThreadPoolExecutor(1) as pool:
        (reply,) = start_long_replies(server, pool, "first", tokens=1200)
        ask(server, "/pause?mode=keep")
        ask(server, "/pause?mode=wait")
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        assert reply.result()["choices"][0]["finish_reason"] == "length"
    ask(server, "/resume")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/pause?mode=later", None, "mode"),
        ("/sleep?level=3", None, "level"),
        ("/sleep?mode=keep", None, "mode"),
        ("/abort_requests", {"request_ids": "all"}, "request_ids"),
        (GENERATE, {}, "token_ids"),
        (GENERATE, {"token_ids": [1 << 20]}, "token_ids"),
        (GENERATE, {"token_ids": [1], "sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        (GENERATE, {"token_ids": [1], "features": {}}, "features"),
    ],
)
def test_a_wrong_value_is_named(server, path, body, field):
    status, answer = call(server, path, body)
    assert (status, answer["error"]["param"].partition("[")[0]) == (400, field)
    assert ask(server, "/is_paused", method="GET") == {"is_paused": False}
