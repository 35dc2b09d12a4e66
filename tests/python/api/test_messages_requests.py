"""What a Messages request asks of the engine, and what is refused."""

import json
import re

import pytest

from scripted import END, calls

pytestmark = pytest.mark.sanitized

PATH = "/v1/messages"
SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "title": "Plan", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA"}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks]}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": {"a": call_id}}


def result(call_id, *blocks, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": turn("", *blocks)["content"], **fields}


HI = {"messages": [turn("user", "Hi")]}


@pytest.fixture
def server(scripted):
    return scripted()


def turns_of(server, *messages, **fields):
    """The prompt's turns after the system and developer ones."""
    prompt = server.prompt_of(PATH, {"messages": messages, **fields})
    return [one.removesuffix(END + "\n") for one in prompt.split("]~b]")[3:]]


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        ({}, {}),
        ({"thinking": {"type": "adaptive"}}, {"thinking": {"type": "adaptive"}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"thinking": True}),
        ({"thinking": {"type": "disabled"}}, {"thinking": False}),
        *(({"output_config": {"effort": one}}, {"reasoning_effort": one}) for one in ["none", "low", "xhigh", "max"]),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"context_management": {"edits": []}, "metadata": {"user_id": "u"}, "stream": None}, {}),
    ],
)
def test_the_prompt_is_that_of_the_same_chat_request(scripted_with_template, fields, chat_fields):
    thought = {"type": "thinking", "thinking": "hm", "signature": "another provider's"}
    request = {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}, text("Be kind.")],
        "tools": [{"input_schema": SCHEMA, "name": "f", "description": "Does."}],
        "messages": [
            {"role": "user", "content": "Hi"},
            turn("assistant", thought, {"type": "redacted_thinking", "data": "x"}, "On "),
            turn("assistant", "it.", use("1")),
            turn("user", "And?", result("1", "ok")),
        ],
    }
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "1"}'}}
    chat = {
        "tools": [{"function": {"name": "f", "description": "Does.", "parameters": SCHEMA}}],
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning": "hm", "content": "On it.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "user", "content": "And?"},
        ],
    }
    server = scripted_with_template
    assert server.prompt_of(PATH, request | fields) == server.prompt_of("/v1/chat/completions", chat | chat_fields)


def test_the_billing_header_never_reaches_the_prompt(scripted_with_template):
    server, rules, header = scripted_with_template, "0123456789" * 2000, "x-anthropic-billing-header: cch="
    plain = server.prompt_of(PATH, HI | {"system": rules})
    assert server.requests[0]["prompt_tokens"] > 20_000
    for system in [[text(header + "1;"), text(rules)], [text(header + "2;"), text(rules)], f"{header}3;\n{rules}"]:
        assert server.prompt_of(PATH, HI | {"system": system}) == plain
    assert server.prompt_of(PATH, HI | {"system": [text(header)]}) == server.prompt_of(PATH, HI)


def test_late_system_messages_stay_where_they_stand(scripted_with_template):
    messages, earlier = [], ""
    for number in range(3):
        messages += [turn("user", f"Question {number}"), turn("system", f"Reminder {number}"), turn("system")]
        prompt = scripted_with_template.prompt_of(PATH, {"system": "Rules.", "messages": messages})
        assert prompt.startswith(earlier)
        assert prompt.endswith(f"Question {number}{END}\n]~b]developer\nReminder {number}{END}\n]~b]ai\n")
        messages.append(turn("assistant", "Answer"))
        earlier = prompt


def test_a_system_message_may_be_cleared_or_set_the_effort(scripted_with_template):
    server, passing = scripted_with_template, turn("system", "Hurry") | {"clear_at": "next_user_message"}
    assert "Hurry" in server.prompt_of(PATH, {"messages": [turn("user", "Hi"), passing]})
    assert "Hurry" not in server.prompt_of(PATH, {"messages": [turn("user", "Hi"), passing, turn("user", "And?")]})
    effort = {"output_config": {"effort": "none"}}
    later = {"messages": [turn("user", "Hi"), {"role": "system", **effort}], "output_config": {"effort": "max"}}
    assert server.prompt_of(PATH, later) == server.prompt_of(PATH, HI | effort)


def test_a_block_that_cannot_be_read_becomes_a_note(server):
    notes = [IMAGE, PDF, {"type": "video"}, {"type": "hologram"}]
    plain = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Minutes"}}
    found = {"type": "search_result", "title": "Title", "source": "wiki", "content": [text("Fact")]}
    user, _, tool, _ = turns_of(
        server,
        turn("user", *notes, plain, found),
        turn("assistant", use("1")),
        turn("user", result("1", "Look:", IMAGE)),
    )
    note = r" omitted: [^\n]*\]"
    assert re.fullmatch(
        rf"user\n\[image{note}\nPlan\n\[document{note}\n\[video{note}\n\['hologram'{note}\nMinutes\nTitle\nwiki\nFact",
        user,
    )
    assert re.fullmatch(rf"tool\n<response>Look:\n\[image{note}</response>", tool)


def test_results_that_do_not_match_their_calls_are_mended(scripted_with_template):
    assert turns_of(
        scripted_with_template,
        turn("user", result("lost", "old")),
        turn("assistant", use("1"), use("2"), use("3")),
        turn("system", "Note"),
        turn("user", result("3", "no\ud83d", is_error=True), result("1"), result("1", "again")),
    ) == [
        "user\n[The result of an earlier tool call:]\nold",
        "ai\n</mm:think>" + calls(*(("f", {"a": call}) for call in "123")),
        "tool\n<response></response>\n<response>[This call has no result.]</response>"
        "\n<response>Error: no\ufffd</response>",
        "developer\nNote",
        "user\n[The result of an earlier tool call:]\nagain",
        "ai\n",
    ]


def test_a_deferred_tool_is_defined_where_it_is_loaded(scripted_with_template):
    server, later = scripted_with_template, {"name": "later", "input_schema": SCHEMA, "defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "later"}
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "inline"}}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    loading = [
        turn("assistant", use("1")),
        turn("user", result("1", reference, reference)),
        turn("system", inline, removal),
    ]
    before = server.prompt_of(PATH, HI | {"tools": [{"name": "f"}]})
    server.reply(calls(("later", {"z": 1})) + END)
    with server.open(PATH, {"tools": [later, {"name": "f"}], "messages": HI["messages"] + loading}) as reply:
        assert json.load(reply)["content"][0]["input"] == {"z": 1}
    after = server.requests[-1]["prompt"]
    assert after.startswith(before)
    assert re.findall(r'<tool>{"name": ?"(\w+)"', after) == ["f", "later", "inline"]
    assert "[The tool 'f' is no longer available.]" in after

    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    listed = server.prompt_of(PATH, HI | {"tools": [later | {"defer_loading": False}]})
    assert server.prompt_of(PATH, HI | {"tools": [later, hosted_search]}) == listed


def test_a_last_assistant_message_is_continued(server):
    server.reply("1}" + END)
    with server.open(PATH, {"messages": [turn("user", "Hi"), turn("assistant", '{"a":')]}) as reply:
        assert json.load(reply)["content"] == [text("1}")]
    assert server.requests[0]["prompt"].endswith(']~b]ai\n</mm:think>{"a":')


def test_sampling_fields_reach_the_engine_and_a_large_budget_is_cut_down(server):
    server.prompt_of(PATH, HI | {"temperature": 0.75, "top_k": 40, "top_p": 0.5, "max_tokens": 9})
    server.prompt_of(PATH, HI | {"max_tokens": 10**6})
    first, second = server.requests
    assert [first[key] for key in ["temperature", "top_k", "top_p", "max_tokens"]] == [0.75, 40, 0.5, 9]
    assert second["max_tokens"] == 4096 - second["prompt_tokens"]


@pytest.mark.parametrize("streamed", [False, True])
def test_an_overflow_has_the_wording_on_which_agents_compact(server, streamed):
    request = {"messages": [turn("user", "7" * 5000)], "stream": streamed}
    with server.open(PATH + "/count_tokens", request) as reply:
        count = json.load(reply)["input_tokens"]
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {count} tokens > 4095 maximum"}
    assert server.refusal(PATH, request) == (400, {"type": "error", "error": error})


def test_a_bad_request_is_refused_with_its_field(server):
    for fields, named in [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [turn("tool", "Hi")]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": [turn("user", {"text": "Hi"})]}, "messages[0].content[0].type"),
        ({"messages": [turn("user", {"type": "tool_result"})]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [turn("assistant", use("1") | {"input": [1]})]}, "messages[0].content[0].input"),
        ({"model": 1}, "model"),
        ({"system": {}}, "system"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": 5}, "temperature"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"thinking": {"type": "often"}}, "thinking.type"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"output_config": {"effort": "huge"}}, "output_config.effort"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"tools": [{"input_schema": SCHEMA}]}, "tools[0].name"),
        ({"tools": [{"name": "f", "input_schema": [1]}]}, "tools[0].input_schema"),
        ({"tools": [{"name": "f", "type": "hologram_20300101"}]}, "tools[0].type"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread.previous_message_id"),
        ({"compaction": {"type": "shred"}}, "compaction.type"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ]:
        status, body = server.refusal(PATH, HI | fields)
        assert (status, body["error"]["type"]) == (400, "invalid_request_error"), fields
        assert body["error"]["message"].startswith(named + " "), body
