"""What the server says of itself, as other projects' programs read it: OpenAPI, the tokenizer, and the metrics."""

import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import jinja2
import pytest

import admin
from conftest import ROOT
from watching import free_port, is_listening, running, wait_until

KEY = {"x-api-key": "sesame"}
HI = [{"role": "user", "content": "What is 47 + 38?"}]

# Every series that the three Grafana dashboards of vLLM 0.33 read.
VLLM_HISTOGRAMS = """e2e_request_latency_seconds inter_token_latency_seconds iteration_tokens_total
    request_decode_time_seconds request_generation_tokens request_max_num_generation_tokens
    request_prefill_time_seconds request_prompt_tokens request_queue_time_seconds
    request_time_per_output_token_seconds time_to_first_token_seconds"""
VLLM_OTHERS = """generation_tokens_total kv_cache_usage_perc num_requests_running num_requests_waiting
    prompt_tokens_total request_success_total"""


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), KEY)
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return json.load(response)


def admin_operations(description):
    """The method of each admin route, by its path."""
    paths = description["paths"].items()
    return {path: method.upper() for path, item in paths for method in item if "tags" in item[method]}


def run_schemathesis(peer, server, folder, *flags):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [peer("schemathesis"), "run", server.url + "/openapi.json", "--checks", checks, *flags]
    command += ["--phases", "examples,fuzzing", "--max-examples", "8", "--seed", "1", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def server(serve):
    flags = ["--max-model-len", 1024, "--override-generation-config.max_new_tokens", 24, "--draft-depth", 2]
    with serve("--device", "cpu", "--api-key", "sesame name=ann", *flags) as running_server:
        yield running_server


def test_the_version_and_every_route_are_described_without_a_key_or_a_model(scripted, sluice):
    url = scripted(api_key="other", loading=True).url
    description, version = fetch(url + "/openapi.json"), fetch(url + "/version")["version"]
    assert subprocess.check_output([sluice, "--version"], text=True).split() == ["sluice", version]
    assert description["info"]["version"] == version
    for_trainers = set(admin_operations(description))
    listed = fetch(url + "/nowhere")["error"]["message"].split(" has ")[1].split(", ")
    assert set(description["paths"]) - for_trainers == set(listed)
    assert for_trainers == set(
        re.findall(r'admin_route\(Verb::\w+, "(.*?)"', (ROOT / "src/server/router.cpp").read_text())
    )


def test_schemathesis_finds_no_answer_that_breaks_the_description(peer, server, tmp_path):
    # The model may fail to write a summary, which is a 500 that the description allows.
    flags = ["--exclude-path", "/v1/responses/compact", "--exclude-path-regex", "^/anthropic/v1/messages"]
    run_schemathesis(peer, server, tmp_path, "-H", "x-api-key: sesame", "--exclude-tag", "admin", *flags)
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize"):
        assert f"POST {path} 200" in server.log


def test_the_admin_routes_answer_as_they_are_described(peer, serve, tmp_path):
    admin.save_adapter(tmp_path / "step-1", *admin.value_adapter(ROOT / "models/pocket", 1))
    flags = ["--max-model-len", 1024, "--override-generation-config.max_new_tokens", 8, "--language-model-only"]
    flags += ["--return-sampling-mask", "--enable-return-routed-experts", *admin.admin_flags(tmp_path)]
    with serve("--device", "cpu", *flags) as server:
        # A request to generate would wait for as long as the server is paused, so those go first.
        key, generate = ["-H", f"Authorization: Bearer {admin.KEY}"], "/inference/v1/generate"
        run_schemathesis(peer, server, tmp_path, *key, "--include-path", generate)
        run_schemathesis(peer, server, tmp_path, *key, "--include-tag", "admin", "--exclude-path", generate)
        operations = admin_operations(fetch(server.url + "/openapi.json"))
    for path, method in operations.items():
        assert f"{method} {path} 200" in server.log


def test_a_client_can_render_the_servers_own_prompts(server):
    info = fetch(server.url + "/tokenizer_info")
    [stop] = fetch(server.url + "/tokenize", {"prompt": info["eos_token"], "add_special_tokens": False})["tokens"]
    assert stop == json.loads((ROOT / "models/pocket/generation_config.json").read_text())["eos_token_id"]
    template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(info["chat_template"])
    prompt = template.render(messages=HI, add_generation_prompt=True)
    assert fetch(server.url + "/tokenize", {"prompt": prompt}) == fetch(server.url + "/tokenize", {"messages": HI})


def test_prometheus_answers_vllms_dashboards_and_ours(peer, server, tmp_path):
    port = free_port()
    target = {"job_name": "sluice", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    target |= {"scrape_interval": "200ms", "authorization": {"credentials": "sesame"}}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [target]}))

    def query(expression):
        answer = fetch(f"http://127.0.0.1:{port}/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    def is_scraped():
        return "Server is ready" in (tmp_path / "log").read_text() and is_listening(port) and query("up == 1")

    command = [peer("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with (tmp_path / "log").open("w") as log, running(*command, cwd=tmp_path, stderr=log):
        wait_until(is_scraped, "Prometheus has no sample", 30)
        fetch(server.url + "/v1/chat/completions", {"messages": HI, "temperature": 0})
        wait_until(lambda: query("rate(vllm:request_success_total[1m]) > 0"), "the request is not seen", 30)

        names = [f"{name}_{part}" for name in VLLM_HISTOGRAMS.split() for part in ("bucket", "sum", "count")]
        assert [name for name in names + VLLM_OTHERS.split() if not query(f'vllm:{name}{{model_name="pocket"}}')] == []
        for name, bounds in {
            "request_prompt_tokens": "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 +Inf",
            "inter_token_latency_seconds": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 "
            "20.0 40.0 80.0 +Inf",
        }.items():
            assert {series["metric"]["le"] for series in query(f"vllm:{name}_bucket")} == set(bounds.split())

        panels = json.loads((ROOT / "packaging/grafana-dashboard.json").read_text())["panels"]
        for expression in [target["expr"] for panel in panels for target in panel["targets"]]:
            values = [
                series["value"][1]
                for series in query(re.sub(r"\$model", ".*", expression).replace("$__rate_interval", "1m"))
            ]
            assert values, expression
            assert "NaN" not in values, expression
