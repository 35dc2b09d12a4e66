"""Real clients, set up as docs/clients.md says, against a scripted model. Each is skipped unless it is installed."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from scripted import END, NS, calls

PAGE = Path(__file__).resolve().parents[3] / "docs/clients.md"
FRAMEWORKS = Path(__file__).resolve().parents[1] / "support/frameworks.py"
NOTE = "The gate opens at 7."
ANSWER = "Seven, it says."
THOUGHT = "<mm:think>Look it up.</mm:think>"
TIMEOUT_S = 300


def program(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name the client's program")
    return os.environ[variable]


def set_up_for(heading, server):
    """The first block of code under this heading."""
    block = re.search(rf"^## {heading}\n.*?```\w+\n(.*?)```", PAGE.read_text(), re.M | re.S)[1]
    return block.replace("http://127.0.0.1:8000", server.url).replace("MiniMax-M3.1-Flash", "scripted")


def exports_in(block):
    return dict(word.split("=", 1) for word in shlex.split(block) if word != "export")


def assert_each_prompt_continues_the_last(server, replies):
    """Which shows that the client sent each reply back whole, and that a prefix cache can serve it."""
    prompts = [request["prompt"] for request in server.requests]
    assert len(prompts) == len(replies)
    for before, reply, after in zip(prompts, replies, prompts[1:], strict=False):
        assert after.startswith(before + reply)


@pytest.fixture
def server(scripted):
    return scripted(window=131072, api_key="KEY", ping_ms=50)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "note.txt").write_text(NOTE)
    return tmp_path


def environment(home, **variables):
    return {"HOME": str(home), "PATH": os.defpath, "NO_PROXY": "127.0.0.1", "DO_NOT_TRACK": "1", **variables}


def run(command, home, server, replies, **variables):
    for reply in replies:
        server.reply(reply)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT_S}
    result = subprocess.run(command, cwd=home, env=environment(home, **variables), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_claude(home, server, replies, **variables):
    quiet = {"DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"}
    variables = exports_in(set_up_for("Claude Code", server)) | quiet | variables
    command = [program("SLUICE_CLAUDE"), "-p", "When does the gate open?", "--output-format", "json"]
    return json.loads(run(command, home, server, replies, **variables).stdout)


def test_claude_code_reads_a_file_and_loads_a_deferred_tool(home, server):
    replies = [
        THOUGHT + "Reading." + calls(("Read", {"file_path": home / "note.txt", "limit": 5})) + END,
        THOUGHT + calls(("ToolSearch", {"query": "select:CronList"})) + END,
        "</mm:think>" + calls(("CronList", {})) + END,
        THOUGHT + ANSWER + END,
    ]
    report = run_claude(home, server, replies)
    assert (report["result"], report["modelUsage"]["scripted"]["contextWindow"]) == (ANSWER, 131072)
    assert report["usage"]["input_tokens"] == sum(request["prompt_tokens"] for request in server.requests)
    assert NOTE in server.requests[1]["prompt"]
    assert '<tool>{"name":"CronList"' in server.requests[2]["prompt"]
    assert_each_prompt_continues_the_last(server, replies)


def test_claude_code_does_not_run_a_cut_off_call(home, server):
    whole = calls(("Read", {"file_path": home / "note.txt", "limit": 5}))
    assert run_claude(home, server, [THOUGHT + whole[: whole.index(NS + "</limit>")], ANSWER + END])["result"] == ANSWER
    assert NOTE not in server.requests[1]["prompt"]


def test_claude_code_learns_that_its_web_search_failed_and_goes_on(home, server):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"permissions": {"allow": ["WebSearch"]}}')
    replies = [
        THOUGHT + calls(("ToolSearch", {"query": "select:WebSearch"})) + END,
        THOUGHT + calls(("WebSearch", {"query": "gate"})) + END,
        THOUGHT + ANSWER + END,
    ]
    assert run_claude(home, server, replies)["result"] == ANSWER
    assert "needs the hosted tool 'web_search'" in server.requests[2]["prompt"]


def run_codex(home, server, replies, *options):
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(quiet + set_up_for("Codex", server))
    command = [program("SLUICE_CODEX"), "exec", "--skip-git-repo-check", *options, "When does the gate open?"]
    result = run(command, home, server, replies, SLUICE_API_KEY="KEY")
    assert result.stdout.strip() == ANSWER
    return result


def test_codex_runs_a_command_and_a_tool_in_a_namespace(home, server):
    replies = [
        THOUGHT + "Reading." + calls(("exec_command", {"cmd": "cat note.txt", "yield_time_ms": 20000})) + END,
        THOUGHT + calls(("multi_agent_v1.close_agent", {"target": "nobody"})) + END,
        THOUGHT + ANSWER + END,
    ]
    assert "Look it up." in run_codex(home, server, replies).stderr
    assert NOTE in server.requests[1]["prompt"]
    assert "<response>invalid agent id nobody" in server.requests[2]["prompt"]
    assert_each_prompt_continues_the_last(server, replies)


def test_codex_works_with_its_web_search_left_on(home, server):
    run_codex(home, server, [THOUGHT + ANSWER + END], "-c", 'web_search="cached"')
    assert "[The tool 'web_search' is not available" in server.requests[0]["prompt"]


def test_codex_under_an_openai_name_patches_a_file_and_searches_for_a_tool(home, server):
    replies = [
        THOUGHT + calls(("apply_patch", {"input": "*** Begin Patch\n*** Add File: a.txt\n+7\n*** End Patch"})) + END,
        THOUGHT + calls(("tool_search", {"query": "close agent"})) + END,
        THOUGHT + calls(("multi_agent_v1.close_agent", {"target": "nobody"})) + END,
        THOUGHT + ANSWER + END,
    ]
    run_codex(home, server, replies, "--model", "gpt-5.5", "--sandbox", "workspace-write")
    assert (home / "a.txt").read_text() == "7\n"
    assert "<response>invalid agent id nobody" in server.requests[3]["prompt"]
    assert_each_prompt_continues_the_last(server, replies)


def test_a_sub_agent_of_codex_gets_its_task(home, server):
    spawn = calls(("collaboration.spawn_agent", {"task_name": "a", "message": "Count them.", "fork_turns": "none"}))
    # The two agents ask in either order, so each gets the same replies.
    pause = calls(("exec_command", {"cmd": "sleep 3"}))
    replies = [spawn + END, *[pause + END] * 2, *[ANSWER + END] * 3]
    run_codex(home, server, replies, "--enable", "multi_agent_v2")
    assert any(request["prompt"].endswith(f"Count them.{END}\n]~b]ai\n") for request in server.requests)


@pytest.mark.parametrize(
    ("agent", "files", "arguments", "call"),
    [
        (
            "claude",
            {".claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}, "model": "theirs"}'},
            ["-p", "When does the gate open?"],
            ("Read", {"file_path": "note.txt"}),
        ),
        (
            "codex",
            {".codex/config.toml": 'model = "gpt-5.5"\nanalytics.enabled = false\nfeatures.plugins = false\n'},
            ["-c", "check_for_update_on_startup=false", "exec", "--skip-git-repo-check", "When does the gate open?"],
            ("exec_command", {"cmd": "cat note.txt", "yield_time_ms": 20000}),
        ),
        (
            "aider",
            {".env": "OPENAI_API_BASE=http://127.0.0.1:1\nOPENAI_API_KEY=other\nLITELLM_LOCAL_MODEL_COST_MAP=True\n"},
            ["--no-git", "--no-analytics", "--no-check-update", "--no-pretty", "note.txt", "-m", "When does it open?"],
            None,
        ),
    ],
)
def test_launch_wins_over_the_users_settings_and_leaves_them(sluice, home, server, agent, files, arguments, call):
    (home / "bin").mkdir()
    (home / "bin" / agent).symlink_to(program(f"SLUICE_{agent.upper()}"))
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    replies = ([THOUGHT + calls(call) + END] if call else []) + [THOUGHT + ANSWER + END]
    command = [sluice, "launch", agent, "--url", server.url, "--", *arguments]
    result = run(command, home, server, replies, SLUICE_API_KEY="KEY", PATH=f"{home}/bin:{os.defpath}")
    assert ANSWER in result.stdout
    assert NOTE in server.requests[-1]["prompt"]
    assert server.requests[-1]["temperature"] == 1
    assert {name: (home / name).read_text() for name in files} == files


@pytest.fixture
def open_webui(home, server):
    """`open_webui(path, body)` calls the API of a running Open WebUI, as its page does."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("SLUICE_OPEN_WEBUI"), "serve", "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"OFFLINE_MODE": "true", "WEBUI_AUTH": "false", "RAG_EMBEDDING_ENGINE": "openai", "DATA_DIR": str(home)}
    variables = environment(home, **exports_in(set_up_for("Open WebUI", server)), **quiet)
    headers = {"Content-Type": "application/json"}

    def call(path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
            return json.load(response)

    with subprocess.Popen(command, cwd=home, env=variables) as process:
        try:
            wait_for(lambda: call("/health"))
            headers["Authorization"] = "Bearer " + call("/api/v1/auths/signin", {"email": "", "password": ""})["token"]
            yield call
        finally:
            process.kill()


def wait_for(probe):
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := probe():
                return found
        time.sleep(0.5)
    return pytest.fail("the client did not get there in time")


def test_open_webui_calls_one_of_its_own_tools(server, open_webui):
    assert "scripted" in [model["id"] for model in open_webui("/api/models")["data"]]
    replies = [THOUGHT + calls(("get_current_timestamp", {})) + END, THOUGHT + ANSWER + END]
    for reply in replies:
        server.reply(reply)
    question = {"id": "question", "role": "user", "content": "What time is it?"}
    request = {"model": "scripted", "messages": [question], "stream": True, "user_message": question}
    chat = open_webui("/api/chat/completions", request | {"id": "answer", "parent_id": None, "session_id": "page"})

    def finished_answer():
        answer = open_webui("/api/v1/chats/" + chat["chat_id"])["chat"]["history"]["messages"]["answer"]
        return answer.get("done") and answer

    output = wait_for(finished_answer)["output"]
    assert [item["type"] for item in output] == [
        "reasoning",
        "function_call",
        "function_call_output",
        "reasoning",
        "message",
    ]
    assert output[-1]["content"][0]["text"] == ANSWER
    assert "current_timestamp" in server.requests[1]["prompt"].split("<response>")[1]
    assert_each_prompt_continues_the_last(server, replies)


@pytest.mark.parametrize(
    "client",
    [
        "agents chat",
        "agents responses",
        "agents stored",
        "langchain chat",
        "langchain responses",
        "langchain stored",
        "langchain messages",
    ],
)
def test_a_framework_makes_several_calls(home, server, client):
    replies = [
        THOUGHT + "Adding." + calls(("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})) + END,
        THOUGHT + calls(("add", {"a": 3, "b": 7})) + END,
        THOUGHT + ANSWER + END,
    ]
    result = run([program("SLUICE_FRAMEWORKS"), FRAMEWORKS, server.url, *client.split()], home, server, replies)
    assert result.stdout.strip() == ANSWER
    assert "<response>3</response>\n<response>7</response>" in server.requests[1]["prompt"]
    assert "<response>10</response>" in server.requests[2]["prompt"]
    if client.endswith("chat"):  # where neither sends reasoning back
        replies = [reply.replace(THOUGHT, "</mm:think>") for reply in replies]
    assert_each_prompt_continues_the_last(server, replies)


def test_openai_agents_goes_on_after_a_cut_off_call(home, server):
    whole = calls(("add", {"a": 1, "b": 2}))
    replies = [whole[: whole.index(NS + "</b>")], ANSWER + END]
    result = run([program("SLUICE_FRAMEWORKS"), FRAMEWORKS, server.url, "agents", "chat"], home, server, replies)
    assert result.stdout.strip() == ANSWER
