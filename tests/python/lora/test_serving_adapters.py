"""Adapters by name on each API, and as they come and go."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from admin import KEY, admin_flags, ask, call, load, save_adapter, value_adapter
from conftest import ServerExitedError
from fake_hub import REPOSITORY, FakeHub
from short_memory import OFFLOADED_MODEL, offloading_flags
from watching import wait_until

PROMPT = random.Random(1).choices(range(500), k=300)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
VALUES = "base_model.model.model.language_model.layers.0.self_attn.v_proj"
SMALL = ["--max-model-len", 4096, "--language-model-only"]


@pytest.fixture(scope="module")
def root(light_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for seed in (1, 2, 3):
        save_adapter(root / f"v{seed}", *value_adapter(light_model, seed))
    return root


@pytest.fixture(scope="module")
def running(serve, light_model, root, device):
    flags = ["--lora-modules", f"first={root / 'v1'}", "--max-loras", 2, *admin_flags(root), "--api-key", "user-key"]
    with serve(light_model, "--device", device, *SMALL, *flags) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    ask(running, "/abort_requests")
    ask(running, "/wake_up")
    call(running, UNLOAD, {"lora_name": "second"})


def complete(server, model, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 1}
    return ask(server, "/v1/completions", body | fields)


def scores(server, model, **fields):
    return complete(server, model, **fields)["choices"][0]["logprobs"]


def names(server):
    return [entry["id"] for entry in ask(server, "/v1/models", method="GET")["data"]]


def test_each_api_takes_an_adapters_name_and_answers_with_it(server, root):
    messages = [{"role": "user", "content": "Hi"}]
    for path, body, key in [
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 24}, "choices"),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 24}, "choices"),
        ("/v1/messages", {"messages": messages, "max_tokens": 24}, "content"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 24}, "output"),
    ]:
        base, adapted = (ask(server, path, body | {"model": model, "seed": 1}) for model in ("model", "first"))
        assert (base["model"], adapted["model"]) == ("model", "first")
        assert [item | {"id": 0} for item in base[key]] != [item | {"id": 0} for item in adapted[key]], path
    entry = ask(server, "/v1/models/first", method="GET")
    assert (entry["parent"], entry["root"]) == ("model", str(root / "v1"))
    assert names(server) == ["model", "first"]
    status, answer = call(server, "/v1/completions", {"model": "second", "prompt": "Hi"})
    assert (status, answer["error"]["message"].partition("; ")[2]) == (404, "this server has 'model', 'first'")


def test_a_request_has_its_own_bits_in_a_batch_and_the_base_has_those_of_a_plain_server(
    server, serve, light_model, device
):
    load(server, "second", "v2")
    models = ["model", "first", "second"]
    alone = [scores(server, model, prompt=PROMPT[:40]) for model in models]
    assert len({json.dumps(one) for one in alone}) == 3
    ask(server, "/pause")
    steps = server.metric("vllm:iteration_tokens_total_count")
    with ThreadPoolExecutor(3) as pool:
        together = [pool.submit(scores, server, model, prompt=PROMPT[:40]) for model in models]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 3)
        ask(server, "/resume")
    assert [future.result() for future in together] == alone
    # Apart they would take 24. The metric can lag a reply by one.
    assert server.metric("vllm:iteration_tokens_total_count") - steps < 16
    with serve(light_model, "--device", device, *SMALL) as plain:
        assert scores(plain, "model", prompt=PROMPT[:40]) == alone[0]
        assert "needs --enable-admin-routes" in call(plain, "/pause")[1]["error"]["message"]


def test_pages_follow_an_adapters_content_and_not_its_name(server, root, light_model):
    def cached(model):
        return complete(server, model, cache_salt="pages")["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(model) for model in ("model", "first", "first")] == [0, 0, 256]
    load(server, "second", shutil.copytree(root / "v1", root / "copy", dirs_exist_ok=True))
    assert cached("second") == 256
    config, tensors = value_adapter(light_model, 1)
    load(server, "second", save_adapter(root / "copy", config | {"lora_alpha": 5}, tensors))
    assert cached("second") == 0
    tensors[f"{VALUES}.lora_A.weight"][-1, -1] += 1
    load(server, "second", save_adapter(root / "copy", config, tensors))
    assert cached("second") == 0
    assert ask(server, "/reset_prefix_cache") == {"success": True}
    assert [cached("first"), cached("first")] == [0, 256]


def test_a_running_request_ends_on_the_adapter_that_it_began_with(server):
    load(server, "second", "v2")
    expected = scores(server, "second", max_tokens=2500)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(scores, server, "second", max_tokens=2500)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        ask(server, "/pause?mode=keep&clear_cache=false")
        assert ask(server, "/load_lora_adapter", {"lora_name": "second", "lora_path": "v3"}) == {"status": "ok"}
        # The spare slot is now taken too.
        status, answer = call(server, LOAD, {"lora_name": "second", "lora_path": "v1", "load_inplace": True})
        assert (status, answer["error"]["code"], reply.done()) == (503, "no_free_slot", False)
        ask(server, "/resume")
        assert reply.result() == expected
    assert scores(server, "second", max_tokens=2500) != expected
    assert "removed" in ask(server, UNLOAD, {"lora_name": "second"})
    assert call(server, UNLOAD, {"lora_name": "second"})[0] == 404
    assert names(server) == ["model", "first"]


def test_a_sleep_keeps_the_adapters_and_the_requests_that_come_meanwhile(server, root, device):
    load(server, "second", "v3")
    expected = [scores(server, model) for model in ("model", "first", "second")]
    load(server, "second", "v2")
    assert ask(server, "/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert ask(server, "/is_sleeping", method="GET") == {"is_sleeping": True}
    load(server, "second", shutil.copytree(root / "v3", root / "gone"))
    shutil.rmtree(root / "gone")
    assert ask(server, "/resume") == {"status": "sleeping"}
    with ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(scores, server, model) for model in ("model", "first", "second")]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 3)
        assert call(server, "/v1/completions", {"prompt": [1 << 20]})[0] == 400
        assert ask(server, "/wake_up")["status"] == "awake"
    assert [reply.result() for reply in replies] == expected
    server.wait_for_log("adapters: their slots are", times=2)


def test_offloaded_experts_and_a_sleep_change_no_bit_of_an_adapter_on_them(serve, sluice, synth, device, root):
    flags = [synth(*OFFLOADED_MODEL), "--max-model-len", 512, "--max-num-seqs", 2, "--language-model-only"]
    flags += ["--max-num-batched-tokens", 256, "--no-self-test"]
    flags += [*admin_flags(root), "--lora-modules", "a=synthetic:8", "b=synthetic:3"]
    placements = [[], offloading_flags(sluice, device, *flags)]
    if device != "cpu":
        placements[1][-1] = "1G"  # of host memory, for the adapters too
        placements.append(["--low-vram", "on"])
    replies = []
    for placement in placements:
        with serve(*flags, "--device", device, *placement) as server:
            for _ in range(2):
                replies.append([scores(server, model, prompt=PROMPT[:40], max_tokens=24) for model in ("a", "b")])
                ask(server, "/sleep")
                ask(server, "/wake_up")
            assert ("experts (" in server.log) == bool(placement)
            assert ("the GPU caches it" in server.log) == (bool(placement) and device != "cpu")
    assert replies[0][0] != replies[0][1]
    assert replies == [replies[0]] * len(replies)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def with_tensor(name, make):
    return lambda tensors: tensors | {name: make(tensors.get(name))}


def with_experts(tensors):
    module = "base_model.model.model.layers.1.mlp.experts"
    return {f"{module}.lora_A.weight": torch.ones(32, 128), f"{module}.lora_B.weight": torch.ones(128, 32)}


REFUSALS = [
    ({"use_dora": True}, dict, "DoRA is not supported"),
    ({"peft_type": "IA3"}, dict, 'peft_type is "IA3"'),
    ({"bias": "all"}, dict, 'bias is "all"'),
    ({"modules_to_save": ["lm_head"]}, dict, "modules_to_save"),
    ({"alora_invocation_tokens": [1]}, dict, "aLoRA"),
    ({"init_lora_weights": "pissa_niter_4"}, dict, "needs a changed base"),
    ({"rank_pattern": {"(": 4}}, dict, "not a regular expression"),
    ({"rank_pattern": {r"(.*)*(.*)*\d\d\d": 4}}, dict, "match limit exceeded"),
    ({"r": 5}, dict, "at the config's rank of 5 this model needs [5, 128]"),
    ({"lora_alpha": "big"}, dict, "lora_alpha"),
    ({"peft_version": "0.18.1"}, with_experts, "before 0.19"),
    ({}, with_experts, "--max-expert-lora-rank 4, and that is 0"),
    (
        {"r": 20},
        lambda t: {k: v.repeat(*((5, 1) if "_A" in k else (1, 5))) for k, v in t.items()},
        "--max-lora-rank is 16",
    ),
    ({}, renamed("layers.1", "layers.2"), "adapts no module that this model has"),
    ({}, renamed("v_proj", "q_proj"), "this model needs [2048, 4]"),
    ({}, renamed("0.self_attn.v_proj.lora_B", "0.self_attn.k_proj.lora_B"), "is missing"),
    ({}, with_tensor(f"{VALUES}.lora_B.weight", lambda b: b / 0), "not finite"),
    ({}, with_tensor(f"{VALUES}.lora_A.weight", lambda a: a.half() * torch.nan), "not finite"),
    ({}, with_tensor(f"{VALUES}.lora_A.weight", lambda a: a.int()), "must be F32, BF16 or F16"),
    ({}, with_tensor(f"{VALUES}.lora_magnitude_vector", lambda _: torch.ones(128)), "neither a lora_A nor a lora_B"),
    ({}, with_tensor("base_model.model.lm_head.base_layer.weight", lambda _: torch.ones(7, 128)), "not for this model"),
    ({}, lambda _: {}, "has no LoRA tensors"),
]


def test_an_adapter_that_cannot_be_applied_is_refused_by_name_and_changes_nothing(server, root, light_model):
    before = scores(server, "first")
    config, tensors = value_adapter(light_model, 2)
    for settings, change, cause in REFUSALS:
        save_adapter(root / "bad", config | settings, change(tensors))
        status, answer = call(server, LOAD, {"lora_name": "first", "lora_path": "bad", "load_inplace": True})
        assert status == 400, cause
        assert cause in answer["error"]["message"]
    weights = root / "bad/adapter_model.safetensors"
    weights.write_bytes((root / "v2" / weights.name).read_bytes()[:-1])
    assert "truncated" in call(server, LOAD, {"lora_name": "second", "lora_path": "bad"})[1]["error"]["message"]
    assert (scores(server, "first", cache_salt="new"), names(server)) == (before, ["model", "first"])


def test_a_config_as_people_save_it_and_each_type_of_tensor_give_the_same_bits(server, root, light_model):
    config, tensors = value_adapter(light_model, 1)
    # The first pattern in the file wins, and it is not the first in sorted order.
    config |= {"lora_alpha": 1, "alpha_pattern": {"v_proj": 4, ".*": 9}, "modules_to_save": [], "use_dora": None}
    for dtype in (torch.bfloat16, torch.float16):
        folder = save_adapter(root / "edited", config, {name: t.bfloat16().to(dtype) for name, t in tensors.items()})
        text = "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n")
        (folder / "adapter_config.json").write_bytes(text.encode())
        load(server, "second", folder)
        assert scores(server, "second", cache_salt=str(dtype)) == scores(server, "first")


def test_names_are_checked(server):
    def refusal(name):
        status, answer = call(server, LOAD, {"lora_name": name, "lora_path": "v2"})
        assert (status, answer["error"]["param"]) == (400, "lora_name")
        return answer["error"]["message"]

    assert "load_inplace" in refusal("first")
    assert "base model" in refusal("model")
    assert "control characters" in refusal("a\nb")
    load(server, "second", "v2")
    assert "--max-loras" in refusal("third")


def test_the_routes_need_their_own_key_and_read_only_under_the_root(server, root, light_model, tmp_path):
    for key in ("user-key", KEY + "x", ""):
        for path in (LOAD, UNLOAD, "/pause", "/sleep", "/abort_requests", "/inference/v1/generate", "/server_info"):
            assert call(server, path, {}, key=key)[0] == 401
    assert call(server, "/v1/completions", {"model": "first", "prompt": "Hi"}, key="user-key")[0] == 200

    outside = save_adapter(tmp_path / "outside", *value_adapter(light_model, 2))
    sibling = shutil.copytree(outside, f"{root}-sibling")
    (root / "link").symlink_to(outside)
    (root / "links").mkdir()
    for file in outside.iterdir():
        (root / "links" / file.name).symlink_to(file)
    for path in (outside, sibling, f"../{root.name}-sibling", "link", "links", "missing", "synthetic:4", "v2\0"):
        assert call(server, LOAD, {"lora_name": "second", "lora_path": str(path)})[0] == 404, path
    (root / "inside").symlink_to(root / "v2")
    load(server, "second", "inside")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--enable-admin-routes"], "needs a key"),
        (["--enable-admin-routes", "--admin-key", "same", "--api-key", "same"], "one of its own"),
        (["--enable-lora", "--lora-modules", "a=synthetic:20", "--max-lora-rank", 8], "--max-lora-rank is 8"),
        (["--enable-lora", "--lora-modules", "a=/no/such/folder"], "adapter_config.json"),
        (["--enable-lora", "--lora-modules", "a=synthetic:1", "a=synthetic:2"], "names two adapters"),
        (["--enable-lora", "--enable-moe-shared-loras"], "an A and a B of its own"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_weights_are_read(serve, light_model, flags, cause):
    with pytest.raises(ServerExitedError, match=cause) as refusal, serve(light_model, *flags):
        pass
    assert "memory:" not in str(refusal.value)


def test_an_adapter_comes_from_the_hub_by_name(serve, light_model, root, tmp_path, monkeypatch):
    with FakeHub() as hub:
        hub.publish({file.name: file.read_bytes() for file in (root / "v1").iterdir()})
        for name, value in {"HF_HOME": tmp_path, "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0}.items():
            monkeypatch.setenv(name, str(value))
        modules = [json.dumps({"name": "hub", "path": REPOSITORY}), f"local={root / 'v1'}"]
        with serve(light_model, "--device", "cpu", *SMALL, "--enable-lora", "--lora-modules", *modules) as server:
            assert scores(server, "hub") == scores(server, "local") != scores(server, "model")
