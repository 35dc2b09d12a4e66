"""Walks the request types of the official SDKs. Every item, block, part and tool is read, or refused by name.

Each string in a sample is a mark of its own, which must then be in the prompt. A newer SDK's additions fail here until
they are read, refused, or listed below as meaningless to the model.
"""

import collections.abc
import itertools
import json
import re
import types
import typing
import urllib.error

import anthropic.types.beta
import openai.types.beta
import openai.types.chat
import openai.types.responses
import pytest
import typing_extensions

from chat_client import CHAT, USER
from scripted import END, ScriptedServer

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# Ids, opaque data, and what only the vendor's service or a user interface reads.
UNREAD_KEYS = {
    *["id", "call_id", "tool_use_id", "tool_call_id", "file_id", "caller", "agent", "cache_control"],
    *["encrypted_content", "encrypted_stdout", "signature", "fingerprint"],
    *["annotations", "citations", "logprobs", "pending_safety_checks", "acknowledged_safety_checks"],
}
# Those of one type: a result repeats its call's name, and a format is enforced and not shown.
UNREAD_IN = {
    "function_call_output": {"name", "namespace"},
    "tool_result": {"toolset_name"},
    "configuration_update": {"text"},
    "shell_call": {"environment"},
    "redacted_thinking": {"data"},
}
# Without a tower these become notes. test_media_apis.py shows them to one.
MEDIA = re.compile("^(image|image_url|file|input_(image|file|audio|video_reference)|computer_screenshot|base64|url)$")
# The vendor would run these. The model is told so, and of the tool search it needs no telling.
HOSTED = re.compile(
    "^(web_search|web_fetch|file_search|code_|image_generation$|programmatic|clock$|advisor_2|tool_search_tool_(r|b)"
    "|mcp$|mcp_toolset$|container_(auto|reference))"
)
REPLY = "{}" + END  # which fits any sample's format
MARKS = (f"mark{number}x" for number in itertools.count())


def samples(hint, depth=0):
    """The least value of a type, and then one for each further member of a union and each optional key within it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return samples(arguments[0], depth)
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in samples(member, depth)]
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (dict, collections.abc.Mapping) or hint is object:
        return [{"title": next(MARKS)}]
    if origin is not None:
        return [[value] for value in samples(arguments[0], depth)]
    if typing_extensions.is_typeddict(hint):
        return object_samples(hint, depth)
    return {str: [next(MARKS)], int: [1], float: [1.0], bool: [False]}.get(hint, [])


def is_required(hint):
    if typing.get_origin(hint) is typing.Annotated:
        return is_required(typing.get_args(hint)[0])
    return typing.get_origin(hint) is typing_extensions.Required


def object_samples(hint, depth):
    hints = typing.get_type_hints(hint, include_extras=True)
    hints.pop("configs", None)  # of a toolset, which test_client_tools.py covers
    required = [key for key, member in hints.items() if is_required(member) or key == "type"]
    options = {key: samples(member, depth + 1) for key, member in hints.items() if key in required or depth < 2}
    least = {key: options[key][0] for key in required}
    further = [least | {key: value} for key, values in options.items() for value in values if value != least.get(key)]
    return [least, *further] if depth < 2 else [least]


def is_hosted(tool):
    if tool.get("type") == "tool_search":
        return tool.get("execution") != "client"
    return any(
        HOSTED.match(str(part.get("type"))) for part in [tool, tool.get("environment")] if isinstance(part, dict)
    )


def marks_to_read(value, in_tools=False):
    if isinstance(value, list):
        return [mark for member in value for mark in marks_to_read(member, in_tools)]
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) and value.startswith("mark") else []
    kind = str(value.get("type"))
    if MEDIA.match(kind) or (in_tools and is_hosted(value)):
        return []
    unread = UNREAD_KEYS | UNREAD_IN.get(kind, set())
    if kind == "reasoning" and "content" in value:
        unread = unread | {"summary"}
    return [
        mark
        for key, member in value.items()
        if key not in unread
        for mark in marks_to_read(member, in_tools or key in ("tools", "definition"))
    ]


def as_block(block):
    role = "assistant" if block["type"] in ("thinking", "redacted_thinking", "tool_use") else "user"
    return {"messages": [USER, {"role": role, "content": [block]}, USER]}


def as_chat_message(message):
    for call in message.get("tool_calls", []):
        if "function" in call:
            call["function"]["arguments"] = json.dumps({"a": call["function"]["arguments"]})
    message.pop("name", None)  # it reaches the template, and MiniMax's show none
    caller = {"role": "assistant", "tool_calls": [{"id": message.get("tool_call_id"), "function": {"name": "f"}}]}
    return {"messages": [USER, *([caller] if message["role"] == "tool" else []), message]}


UNIONS = {
    "items": (RESPONSES, openai.types.responses.ResponseInputItemParam, lambda item: {"input": [item, USER]}),
    "beta items": (RESPONSES, openai.types.beta.BetaResponseInputItemParam, lambda item: {"input": [item, USER]}),
    "tools": (RESPONSES, openai.types.responses.ToolParam, lambda tool: {"input": "Hi", "tools": [tool]}),
    "chat messages": (CHAT, openai.types.chat.ChatCompletionMessageParam, as_chat_message),
    "chat tools": (
        CHAT,
        openai.types.chat.ChatCompletionToolUnionParam,
        lambda tool: {"messages": [USER], "tools": [tool]},
    ),
    "blocks": (MESSAGES, anthropic.types.beta.BetaContentBlockParam, as_block),
    "anthropic's tools": (
        MESSAGES,
        anthropic.types.beta.BetaToolUnionParam,
        lambda tool: {"messages": [USER], "tools": [tool]},
    ),
}
# What a refusal may name. Some samples have an image with no source.
REFUSED = ["'video_read'", "Item with id", "function_call", "not 'function'", "image_url is required"]


@pytest.fixture(scope="module")
def server(bin_dir, tmp_path_factory):
    with ScriptedServer(bin_dir, tmp_path_factory.mktemp("scripted"), window=65536) as running:
        running.reply(REPLY)
        yield running


def fault_in(server, path, body):
    """A reply must be waiting, and one is again afterwards."""
    try:
        # With no call allowed, no grammar is compiled, and the prompt is the same.
        server.open(path, body | {"tool_choice": {"type": "none"} if path == MESSAGES else "none"}).close()
    except urllib.error.HTTPError as error:
        with error:
            message = json.load(error)["error"]["message"]
        return None if error.code < 500 and any(name in message for name in REFUSED) else message
    server.reply(REPLY)
    prompt = json.loads((server.folder / "requests.jsonl").read_bytes().rsplit(b"\n", 2)[-2])["prompt"]
    if any(not is_hosted(tool) for tool in body.get("tools", [])) and "<tool>" not in prompt:
        return "the tool is not offered"
    hosted = [tool for tool in body.get("tools", []) if is_hosted(tool) and "tool_search" not in tool["type"]]
    if hosted and "is not available on this server" not in prompt:
        return "the hosted tool is dropped"
    return next((f"{mark} is dropped" for mark in marks_to_read(body) if mark not in prompt), None)


@pytest.mark.parametrize("union", UNIONS)
def test_each_member_is_read_or_refused_by_name(server, union):
    path, hint, request_with = UNIONS[union]
    members = samples(hint)
    if union == "beta items":
        usual = {item["type"] for item in samples(UNIONS["items"][1])}
        members = [item for item in members if item["type"] not in usual]
    assert len(members) > 5
    faults = [(fault, member) for member in members if (fault := fault_in(server, path, request_with(member)))]
    assert not faults, "\n".join(map(str, faults))
