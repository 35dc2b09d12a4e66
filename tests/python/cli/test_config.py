"""The file of --config, and flags that take several values."""

import json
import subprocess

import anthropic
import openai
import pytest

SMALL = ["--device", "cpu", "--max-model-len", 256]
CONFIG = """\
---
# As in vLLM's docs
model: synthetic:tiny
device: "cpu"
max_model_len: 1_024   # tokens
served-model-name:
  - no
  - 010
api-key: [0123, 'sk:a#b name=ann']
port: 1
kv-cache-dtype: fp8
quantization: null
trust-remote-code: True
enforce-eager: false
language-model-only: no
enable-lora: off
limit-mm-per-prompt: {image: 0}
limit-mm-per-prompt.video: 0
allowed-origins: ["http://a.test", http://b.test]
cache-dir: ~/my cache
override-generation-config:
  temperature: 0.0
  max_new_tokens: 3
...
"""


def client_of(server, key):
    return openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0)


def test_a_file_saved_on_windows_sets_each_kind_of_flag_and_the_command_line_wins(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "saved.yml").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    (tmp_path / "link").symlink_to("saved.yml")
    flags = ["--kv_cache_dtype=nvfp4", "--override-generation-config.max_new_tokens", 2]
    with serve("--config", tmp_path / "link", *flags) as server:
        for said in ["window of 1024 tokens", "tokens, nvfp4)", "no vision tower", "--trust-remote-code has no effect"]:
            assert said in server.log
        assert [model.id for model in client_of(server, "0123").models.list()] == ["no", "010"]
        asked = {"model": "010", "messages": [{"role": "user", "content": "A"}], "extra_body": {"ignore_eos": True}}
        reply = client_of(server, "sk:a#b").chat.completions.create(**asked, extra_headers={"Origin": "http://b.test"})
        assert (reply.model, reply.usage.completion_tokens) == ("no", 2)
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "83").models.list()
    assert (tmp_path / "my cache").is_dir()


def test_the_command_lines_model_keys_and_synonyms_replace_the_files(serve, sluice, tmp_path):
    config = tmp_path / "sluice.yaml"
    config.write_text("model: absent\napi-key: old\ngpu-memory-utilization: 0.9\nlog-level: error\nhost: 127.0.0.1\n")
    flags = ["--gpu-memory", "1G", "--uvicorn-log-level", "info", *SMALL]
    with serve("--config", config, *flags, "--api-key", "new", "synthetic:tiny") as server:
        client_of(server, "new").models.list()
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "old").models.list()
    # chat has no --host.
    command = [sluice, "chat", "synthetic:tiny", "--config", config, *map(str, SMALL)]
    assert subprocess.run(command, input=b"", capture_output=True, timeout=60).returncode == 0


ALIASES = "hf-overrides:\n  a0: &a0 [1, 1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            "port: 0\n\nmax-model-length: 8\n",
            "line 3: serve has no flag 'max-model-length'; did you mean max-model-len?",
        ),
        ("device: cpu\nport: eighty\n", "line 2: --port: expected a whole number"),
        ("port: 1\nport: 2\n", "line 2: port is already set at sluice.yaml, line 1"),
        ("port: [1, 2]\n", "line 1: port takes a single value"),
        ("enforce-eager: maybe\n", "line 1: enforce-eager must be true or false"),
        ("api-key:\n", "line 1: api-key has no value"),
        ("api-key: []\n", "line 1: api-key has no value"),
        ("api-key: ${secret}\n", "line 1 has a variable or command that was not expanded"),
        ("api-key: ''\n", "line 1: a key must be"),
        ("--api-key=secret: 1\n", "line 1: serve has no flag '--api-key'"),
        ("headless: true\n", "line 1: --headless: several hosts are started with mpirun"),
        ("config: other.yaml\n", "line 1: config belongs on the command line"),
        ("api-key=secret\n", "line 1: expected a flag and its value on each line"),
        ("hf-overrides:\n\trope_theta: 1\n", "indent with spaces, not tabs"),
        ('port: 0\napi-key: "secret\n', "from line 2"),
        ("port: 0\n---\nport: 1\n", "line 3: a second document"),
        ("hf-overrides: &a {b: *a}\n", "too deep or too large"),
        (ALIASES, "too deep or too large"),
        ("port: 0\n".encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_in_the_file_is_named_with_its_line(sluice, tmp_path, text, complaint):
    (tmp_path / "sluice.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    command = [sluice, "serve", "./absent", "--config", "sluice.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "sluice.yaml" in result.stderr
    assert complaint in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("line", "names", "weights"),
    [
        ("--api-key k1 k2 --served-model-name a b", ["a", "b"], "pocket"),
        ("--served-model-name a org/b --api-key k1 k2 synthetic:tiny", ["a", "org/b"], "random"),
        ("--api-key k1 --served-model-name a synthetic:tiny --api-key=k2 --served-model-name a", ["a"], "random"),
        ("synthetic:tiny --served-model-name a /srv/b --api-key k1 k2", ["a", "/srv/b"], "random"),
    ],
)
def test_names_and_keys_may_be_several_with_the_model_anywhere(serve, line, names, weights):
    with serve(*line.split(), *SMALL) as server:
        theirs = anthropic.Anthropic(base_url=server.url, api_key="k1", _strict_response_validation=True)
        ours = openai.OpenAI(base_url=server.url + "/v1", api_key="k2", _strict_response_validation=True)
        for client, error in [(ours, openai.NotFoundError), (theirs, anthropic.NotFoundError)]:
            assert [model.id for model in client.models.list()] == names
            assert client.models.retrieve(names[-1]).id == names[-1]
            with pytest.raises(error, match="this server has 'a'"):
                client.models.retrieve("other")
        assert json.loads(ours.get(server.url + "/status", cast_to=str))["weights"] == weights


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--api-key k acme/pocket", "acme/pocket"),
        ("--config FILE --api-key k acme/pocket", "acme/pocket"),
        ("--config FILE --served-model-name a acme/pocket", "acme/file"),
    ],
)
def test_a_hub_name_after_a_key_is_still_the_model(sluice, tmp_path, line, model):
    (tmp_path / "FILE").write_text("model: acme/file\nuds: /absent/socket\n")
    command = [sluice, "serve", "--port", "0", *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert f"no folder '{model}'" in result.stderr
