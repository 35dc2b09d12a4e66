"""A request takes at most ten times its size in memory, and a fixed allowance more if it is dense with JSON values."""

import json
import random
import string

import pytest

from media_client import image_part, plain_png
from server_memory import MIB, growth, send
from text_probe import unpack_real_tokenizer

pytestmark = pytest.mark.uninstrumented

SIZE = 3 * MIB
ALLOWANCE = 64 * MIB
MOST_VALUES = 500_000
MOST_ENTRIES = 65_536
MOST_ENTRY_VALUES = 20_000
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COUNT, INPUT_TOKENS = MESSAGES + "/count_tokens", RESPONSES + "/input_tokens"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module", params=["pocket", "MiniMax-M3.1-Flash"])
def server(request, serve, synth, tmp_path_factory):
    """Its window is small, so a long prompt is refused once it has been tokenized, and the model does no work."""
    folder = request.config.rootpath / "models/pocket"
    if request.param != "pocket":
        real = request.getfixturevalue("real_dir")
        tokenizer = unpack_real_tokenizer(real, tmp_path_factory.mktemp("real") / "tokenizer.json")
        files = ["--tokenizer", tokenizer, "--chat-template", real / request.param / "chat_template.jinja"]
        folder = synth("--layers", 1, "--hidden", 128, "--kv-heads", 1, *files)
    with serve(folder, "--device", "cpu", "--max-model-len", 1024, "--request-memory", "2G") as running:
        send(running, CHAT, {"messages": [user([image_part(plain_png("red"))])], "max_tokens": 1})  # what is made once
        yield running


# For the slow cases, whose memory hardly depends on the model.
only_pocket = pytest.mark.parametrize("server", ["pocket"], indirect=True)


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def check(server, path, body, allowance=0, codes=(None, "context_length_exceeded")):
    data = body if isinstance(body, bytes) else compact(body).encode()
    [(_, answer)], peak = growth(server, (path, data))
    print(f"{len(data) / MIB:.1f} MiB took {peak / MIB:.1f}: {peak / len(data):.1f} times")  # pytest -s shows it
    error = answer.get("error") or {"message": ""}
    is_too_long = error["message"].startswith("prompt is too long")  # Messages has no codes
    assert ("context_length_exceeded" if is_too_long else error.get("code", error.get("type"))) in codes, error
    assert peak <= 10 * len(data) + allowance


def drawn(pieces, size=SIZE):
    """Random pieces, which take about `size` bytes as JSON."""
    block = "".join(random.Random(0).choices(pieces, k=20_000))
    return block * (size // len(compact(block).encode()))


def user(content):
    return {"role": "user", "content": content}


def calling(arguments, name="f", call_id=""):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": compact(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


WORDS = ["the ", "of ", "server ", "returns ", "a ", "value, ", "Memory ", "tokenizer ", "is ", "long. "]
TEXTS = {
    "prose": WORDS,
    "chinese": [*map(chr, range(0x4E00, 0x5E00)), *"\u3002" * 200],
    "korean": [*map(chr, range(0xAC00, 0xD7A4))],
    "escapes": '\n\t"\\a',
    "digits": string.digits,
    "punctuation": "!#$%&()*+,-./:;<=>?@[]^_`{|}~",
    "one word": string.ascii_lowercase,
    "one letter": "a",
    "spaces": " ",
    "accents": "\u0316\u0301",
}
EDITS = {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}
PLACES = {
    "chat": lambda text: (CHAT, {"messages": [user(text)]}),
    "reasoning": lambda text: (CHAT, {"messages": [{"role": "assistant", "content": "", "reasoning": text}]}),
    "argument": lambda text: (CHAT, {"messages": [calling({"text": text})]}),
    "result": lambda text: (CHAT, {"messages": [calling({}), {"role": "tool", "content": text}]}),
    "tool": lambda text: (COUNT, {"messages": HI, "tools": [{"name": "f", "description": text}]}),
    "beside an image": lambda text: ("/tokenize", {"messages": [user([text, image_part(plain_png("red"))])]}),
    "completions": lambda text: ("/v1/completions", {"prompt": text}),
    "tokenize": lambda text: ("/tokenize", {"prompt": text}),
    "tokenize messages": lambda text: ("/tokenize", {"messages": [user(text)]}),
    "messages": lambda text: (MESSAGES, {"messages": [user(text)]}),
    "count_tokens": lambda text: (COUNT, {"messages": [user(text)], **EDITS}),
    "responses": lambda text: (RESPONSES, {"input": text}),
    "truncation": lambda text: (RESPONSES, {"input": text, "truncation": "auto"}),
    "instructions": lambda text: (INPUT_TOKENS, {"input": "Hi", "instructions": text}),
}


@pytest.mark.parametrize(
    ("kind", "place"), sorted({(kind, "chat") for kind in TEXTS} | {("punctuation", place) for place in PLACES})
)
def test_a_long_text(server, kind, place):
    check(server, *PLACES[place](drawn(TEXTS[kind])))


@pytest.mark.parametrize("token", [1, 300])
@pytest.mark.parametrize(
    ("path", "field"), [("/v1/completions", "prompt"), (CHAT, "input_ids"), ("/detokenize", "tokens")]
)
def test_token_ids(server, path, field, token):
    check(server, path, {field: [token] * (SIZE // len(f"{token},"))})


def test_an_image(server):
    file = plain_png("red") + random.Random(0).randbytes(SIZE)
    check(server, CHAT, {"messages": [user([image_part(file)])], "max_tokens": 1})


def history(path, rounds, result):
    """An agent's calls and their results, with 400 tools."""
    properties = {f"key_{key}": {"type": "string", "description": "What the key is for."} for key in range(8)}
    schema = {"type": "object", "properties": properties, "required": ["key_0"]}
    tools = [{"name": f"mcp__server__tool_{tool}", "description": "It does a thing. " * 10} for tool in range(400)]
    items = [user("Fix the tests.")]
    for number in range(rounds):
        call_id, arguments = f"call_{number:024}", {"path": f"src/file_{number}.py", "limit": 20}
        if path == CHAT:
            items += [calling(arguments, "read", call_id), {"role": "tool", "tool_call_id": call_id, "content": result}]
        elif path == MESSAGES:
            use = {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}
            items.append({"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, use]})
            items.append(user([{"type": "tool_result", "tool_use_id": call_id, "content": result}]))
        else:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me look."}]})
            items.append({"type": "function_call", "call_id": call_id, "name": "read", "arguments": compact(arguments)})
            items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    if path == MESSAGES:
        return {"messages": items, "tools": [{**tool, "input_schema": schema} for tool in tools]}
    functions = [{**tool, "parameters": schema} for tool in tools]
    if path == CHAT:
        return {"messages": items, "tools": [{"type": "function", "function": function} for function in functions]}
    return {"input": items, "tools": [{"type": "function", **function} for function in functions]}


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_an_agents_history(server, path):
    check(server, path, history(path, 4000, "    total += len(line)  # so far\n" * 20))


@only_pocket
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_a_million_tokens_of_short_calls(server, path):
    check(server, path, history(path, 20_000, "No such file or directory."), ALLOWANCE)


def nested(depth):
    return {"": nested(depth - 1)} if depth else 0


def turn(blocks):
    return [{"role": "assistant", "content": blocks}, *HI]


def namespaces(count):
    tools = [{"type": "function", **name} for name in NAMES[:2500]]
    return [{"type": "namespace", "name": f"{number:0256}", "tools": tools} for number in range(count)]


def most_of(entry, values):
    """As many as one request may have, of an entry that holds this many values."""
    return [entry] * min((MOST_VALUES - 20) // values, MOST_ENTRIES - 2)


def keyed_calls(count, key_bytes):
    """Each has 1,000 arguments."""
    keys = drawn(TEXTS["punctuation"], 30_000)
    use = {**USE, "input": {keys[at : at + key_bytes]: 0 for at in range(1000)}}
    return {"messages": turn([use]) * count}


TRIPLED = "\U0001d160"  # 4 bytes, and 12 once it is normalized
ZEROS = [0] * (MOST_ENTRY_VALUES - 100)
TREES = [nested(99)] * 199
USE = {"type": "tool_use", "id": "", "name": "f"}
USES = [USE] * 3000  # the server adds a result for each
NAMES = [{"name": f"{number:x}"} for number in range(MOST_ENTRIES - 2)]
DENSE = {
    "messages": lambda: (CHAT, {"messages": most_of(user(""), 3)}),
    "parts": lambda: (CHAT, {"messages": most_of(user([""] * len(ZEROS)), MOST_ENTRY_VALUES)}),
    "calls and arguments": lambda: (COUNT, {"messages": turn(USES) * 21 + turn([{**USE, "input": {"a": ZEROS}}]) * 12}),
    "tools": lambda: (CHAT, {"messages": HI, "tools": [{"function": name} for name in NAMES]}),
    "namespaces": lambda: (RESPONSES, {"input": "Hi", "tools": namespaces(2)}),
    "schemas": lambda: (CHAT, {"messages": HI, "tools": most_of({"function": {"name": "f", "a": TREES}}, 20_000)}),
    "short keys": lambda: (COUNT, keyed_calls(490, 8)),
    "longer keys": lambda: (COUNT, keyed_calls(245, 16)),
    "long keys": lambda: (COUNT, keyed_calls(3, 1024)),
    "lengthened text": lambda: (CHAT, {"messages": [user(TRIPLED * (MOST_VALUES - 20))]}),
    "metadata": lambda: (RESPONSES, {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": TREES * 25}}),
}


@only_pocket
@pytest.mark.parametrize("shape", DENSE)
def test_the_densest_bodies_that_are_accepted(server, shape):
    check(server, *DENSE[shape](), ALLOWANCE)


@only_pocket
@pytest.mark.parametrize(
    "body",
    [
        {"messages": [user("")] * (MOST_ENTRIES + 1)},
        {"messages": [user([""] * MOST_ENTRY_VALUES)]},
        {"messages": HI, "unused": [TREES] * 26},
        {"messages": HI, "chat_template_kwargs": {"a": TREES * 25}},
        b'{"messages": [{"role": "user", "content": "%s"}]}' % bytes(SIZE),
        {"messages": [user(TRIPLED * 2_000_000)]},
        {"messages": [calling({f"{key:01024}": 0 for key in range(5000)})]},
    ],
    ids=["entries", "one entry", "values", "variables", "NULs", "lengthened text", "long keys"],
)
def test_denser_bodies_are_refused(server, body):
    check(server, CHAT, body, ALLOWANCE, ["too_many_values"])


@only_pocket
def test_namespaces_of_too_many_tools_are_refused(server):
    body = {"input": "Hi", "tools": namespaces(30)}
    assert "over 5000 tools" in send(server, RESPONSES, body)[1]["error"]["message"]
