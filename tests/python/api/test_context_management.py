"""`context_management` on both APIs, and tools that only the vendor's servers could run."""

import anthropic
import openai
import pytest

from chat_client import CHAT, USER
from scripted import END

pytestmark = pytest.mark.sanitized

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SUMMARY = "The gate opens at 7."
CLEARED = "[This result was cleared to save room.]"
THINKING, TOOL_USES, COMPACT = "clear_thinking_20251015", "clear_tool_uses_20250919", "compact_20260112"
TOOLS = [{"name": "f", "input_schema": {"type": "object"}}, {"name": "g", "input_schema": {"type": "object"}}]
FUNCTION = {"type": "function", "name": "f"}
both_ways = pytest.mark.parametrize("streamed", [False, True])


def use(number, name="f"):
    thought = {"type": "thinking", "thinking": f"thought{number}", "signature": "s"}
    call = {"type": "tool_use", "id": str(number), "name": name, "input": {"a": f"input{number}"}}
    result = {"type": "tool_result", "tool_use_id": str(number), "content": f"result{number}" + "x" * 100}
    return [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]


def said(words):
    return {"role": "user", "content": words}


# Three turns, of which the last has three calls.
WORK = [said("first"), *use(1), said("second"), *use(2, "g"), said("third"), *use(3), *use(4), *use(5)]


def amount(unit, value):
    return {"type": unit, "value": value}


def edits(kind, **fields):
    return {"context_management": {"edits": [{"type": kind, **fields}]}}


def present(prompt, word):
    return [number for number in range(1, 6) if f"{word}{number}" in prompt]


@pytest.fixture
def server(scripted):
    return scripted(window=16384)


@pytest.fixture
def messages(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, timeout=60, _strict_response_validation=True
    ) as client:
        yield client.beta.messages


@pytest.fixture
def responses(server):
    with openai.OpenAI(
        base_url=server.url + "/v1", api_key="none", max_retries=0, timeout=60, _strict_response_validation=True
    ) as client:
        yield client.responses


def ask(messages, streamed=False, /, **fields):
    request = {"model": "any", "max_tokens": 20, "system": "Be brief.", "messages": WORK, "tools": TOOLS} | fields
    if not streamed:
        return messages.create(**request)
    with messages.stream(**request) as stream:
        return stream.get_final_message()


def respond(responses, streamed=False, **fields):
    request = {"model": "any", "instructions": "Be brief.", "max_output_tokens": 20} | fields
    if not streamed:
        return responses.create(**request)
    with responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event for event in events if event.type == "response.output_item.done"]
    assert [(event.output_index, event.item.id) for event in done] == [
        (index, item.id) for index, item in enumerate(events[-1].response.output)
    ]
    return events[-1].response


@pytest.mark.parametrize(
    ("fields", "kept", "cleared"),
    [
        ({"keep": "all"}, [1, 2, 3, 4, 5], []),  # as Claude Code sends it
        ({"keep": {"type": "all"}}, [1, 2, 3, 4, 5], []),
        ({"keep": amount("thinking_turns", 2)}, [2, 3, 4, 5], [1]),
        ({}, [3, 4, 5], [2]),
    ],
)
def test_thinking_is_cleared_by_turns(server, messages, fields, kept, cleared):
    server.reply(END)
    applied = ask(messages, **edits(THINKING, **fields)).context_management.applied_edits
    assert present(server.requests[0]["prompt"], "thought") == kept
    assert [edit.cleared_thinking_turns for edit in applied] == cleared


@pytest.mark.parametrize(
    ("fields", "results", "inputs"),
    [
        ({}, [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        ({"trigger": amount("tool_uses", 5)}, [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        ({"trigger": amount("tool_uses", 4)}, [3, 4, 5], [1, 2, 3, 4, 5]),
        ({"trigger": amount("input_tokens", 500), "clear_tool_inputs": True}, [3, 4, 5], [3, 4, 5]),
        ({"trigger": amount("input_tokens", 500), "clear_tool_inputs": ["g"]}, [3, 4, 5], [1, 3, 4, 5]),
        (
            {"trigger": amount("tool_uses", 1), "keep": amount("tool_uses", 1), "exclude_tools": ["g"]},
            [2, 5],
            [1, 2, 3, 4, 5],
        ),
        (
            {"trigger": amount("tool_uses", 1), "clear_at_least": amount("input_tokens", 1000)},
            [1, 2, 3, 4, 5],
            [1, 2, 3, 4, 5],
        ),
    ],
)
@both_ways
def test_tool_uses_are_cleared_past_their_trigger(server, messages, streamed, fields, results, inputs):
    server.reply(END)
    applied = ask(messages, streamed, **edits(TOOL_USES, **fields)).context_management.applied_edits
    prompt = server.requests[0]["prompt"]
    assert (present(prompt, "result"), present(prompt, "input")) == (results, inputs)
    assert prompt.count(CLEARED) == sum(edit.cleared_tool_uses for edit in applied) == 5 - len(results)


def test_a_count_gives_the_size_before_and_after_the_edits(server, messages):
    request = {"model": "any", "messages": WORK}
    edited = request | edits(TOOL_USES, trigger=amount("tool_uses", 1))
    count = messages.count_tokens(**edited)
    assert count.context_management.original_input_tokens == messages.count_tokens(**request).input_tokens
    server.reply(END)
    reply = messages.create(max_tokens=9, **edited)
    assert count.input_tokens == reply.usage.input_tokens
    saved = count.context_management.original_input_tokens - count.input_tokens
    assert reply.context_management.applied_edits[0].cleared_input_tokens == saved > 0


def assert_goes_on_from_the_summary(whole, summarizing, replying, following):
    assert summarizing["prompt"].startswith(whole["prompt"].removesuffix("ai\n") + "user\n")
    assert summarizing["max_tokens"] > replying["max_tokens"] == 20
    assert SUMMARY in replying["prompt"]
    assert "Be brief." in replying["prompt"]
    assert "first" not in replying["prompt"]
    assert following["prompt"].startswith(replying["prompt"] + "</mm:think>Seven." + END)


@both_ways
def test_a_long_message_history_is_summarized_before_the_reply(server, messages, streamed):
    for reply in [END, SUMMARY + END, "</mm:think>Seven." + END, END]:
        server.reply(reply)
    size = ask(messages, **edits(COMPACT)).usage.input_tokens
    rule = edits(COMPACT, trigger=amount("input_tokens", size - 1), instructions="Sum it up.")
    reply = ask(messages, streamed, **rule)
    assert (reply.content[0].content, reply.content[1].text, reply.stop_reason) == (SUMMARY, "Seven.", "end_turn")
    assert [(one.type, one.input_tokens) for one in reply.usage.iterations] == [
        ("compaction", server.requests[1]["prompt_tokens"]),
        ("message", server.requests[2]["prompt_tokens"]),
    ]
    assert "Sum it up." in server.requests[1]["prompt"]
    ask(messages, messages=[*WORK, {"role": "assistant", "content": reply.content}, USER], **rule)
    assert_goes_on_from_the_summary(*server.requests)


@both_ways
@pytest.mark.parametrize(
    "fields",
    [
        edits(COMPACT, trigger=amount("input_tokens", 1), pause_after_compaction=True),
        {"compaction": {"type": "summarize"}},
    ],
)
def test_a_summary_can_be_the_whole_answer(server, messages, streamed, fields):
    server.reply(SUMMARY + END)
    reply = ask(messages, streamed, **fields)
    assert ([block.content for block in reply.content], reply.stop_reason) == ([SUMMARY], "compaction")
    server.reply(END)
    ask(messages, messages=[{"role": "assistant", "content": reply.content}])
    assert server.requests[1]["prompt"].endswith(f"{SUMMARY}{END}\n]~b]ai\n")


def test_a_tool_that_was_loaded_outlasts_a_summary(server):
    found = {"type": "tool_reference", "tool_name": "late"}
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": SUMMARY}]}
    request = {"tools": [*TOOLS, {"name": "late", "defer_loading": True}], "messages": [said([found]), summary]}
    assert server.prompt_of(MESSAGES, request).count('<tool>{"name":"late"') == 1


@both_ways
@pytest.mark.parametrize("chained", [False, True])
def test_a_long_input_is_summarized_before_the_response(server, responses, streamed, chained):
    for reply in [END, SUMMARY + END, "</mm:think>Seven." + END, END]:
        server.reply(reply)
    history = [said("first" + "x" * 500), {"role": "assistant", "content": "Yes."}, USER]
    size = respond(responses, input=history, context_management=[{"type": "compaction"}]).usage.input_tokens
    rule = {"context_management": [{"type": "compaction", "compact_threshold": size - 1}]}
    reply = respond(responses, streamed, input=history, **rule)
    assert ([item.type for item in reply.output], reply.output_text) == (["compaction", "message"], "Seven.")
    if chained:
        respond(responses, input=[USER], previous_response_id=reply.id, **rule)
    else:
        respond(responses, input=[*history, *(item.to_dict(warnings=False) for item in reply.output), USER], **rule)
    assert_goes_on_from_the_summary(*server.requests)


def test_a_history_past_the_window_is_summarized_whatever_the_threshold(server, responses):
    server.reply(SUMMARY + END)
    server.reply("Seven." + END)
    history = [{"role": role, "content": "7" * 1000} for role in ["user", "assistant"] * 10]
    assert respond(responses, input=history, context_management=[{"type": "compaction"}]).output_text == "Seven."


@both_ways
def test_an_unfinished_summary_fails_the_request(server, messages, streamed):
    server.reply("Half is")
    with pytest.raises(anthropic.APIError, match="did not finish its summary"):
        ask(messages, streamed, **edits(COMPACT, trigger=amount("input_tokens", 1)))
    assert len(server.requests) == 1


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
MCP = {"type": "mcp", "server_label": "wiki", "server_url": "https://example.com"}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, edits("clear_all_20300101"), "'clear_all_20300101'"),
        (MESSAGES, edits(TOOL_USES, keep=amount("input_tokens", 1)), "edits[0].keep.type"),
        (MESSAGES, edits(THINKING, keep=amount("thinking_turns", 0)), "edits[0].keep.value"),
        (MESSAGES, {"context_management": {"edits": [{"type": THINKING}] * 2}}, "edits[1].type"),
        (MESSAGES, edits(THINKING) | {"compaction": {"type": "summarize"}}, "compaction cannot"),
        (RESPONSES, {"context_management": [{"type": "forget"}]}, "'forget'"),
        (MESSAGES, {"tools": [SEARCH]}, "hosted tool 'web_search'"),  # as Claude Code's WebSearch asks
        (MESSAGES, {"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted tool"),
        (MESSAGES, {"mcp_servers": [{"type": "url", "name": "wiki", "url": MCP["server_url"]}]}, "hosted tool 'wiki'"),
        (RESPONSES, {"tools": [MCP]}, "hosted tool 'wiki'"),
        (
            RESPONSES,
            {"tools": [FUNCTION, MCP], "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [MCP]}},
            "hosted tool 'wiki'",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, named):
    status, body = server.refusal(path, {"messages" if path == MESSAGES else "input": [USER]} | fields)
    assert status == 400
    assert named in body["error"]["message"]


@both_ways
def test_the_model_and_the_client_are_told_of_a_hosted_tool(server, messages, responses, streamed):
    server.reply(END)
    server.reply(END)
    assert ask(messages, streamed, tools=[*TOOLS, SEARCH]).unavailable_tools == ["web_search"]
    tools = [FUNCTION, {"type": "web_search"}]
    assert respond(responses, streamed, input="Hi", tools=tools).unavailable_tools == ["web_search"]
    for request in server.requests:
        assert "Be brief.\n[The tool 'web_search' is not available on this server." in request["prompt"]


def test_chat_tells_them_of_web_search_options(server):
    server.reply(END)
    with server.open(CHAT, {"messages": [USER], "web_search_options": {}}) as reply:
        assert b'"unavailable_tools":["web_search"]' in reply.read()
    assert "[The tool 'web_search' is not available" in server.requests[0]["prompt"]


def test_a_hosted_tool_that_comes_later_keeps_the_prompt_before_it(server):
    before = server.prompt_of(RESPONSES, {"tools": [FUNCTION], "input": [USER]})
    later = {"type": "additional_tools", "role": "developer", "tools": [MCP]}
    after = server.prompt_of(RESPONSES, {"tools": [FUNCTION], "input": [USER, later, USER]})
    assert "[The tool 'wiki' is not available" in after.removeprefix(before.removesuffix("ai\n"))
    assert after.startswith(before.removesuffix("ai\n"))
