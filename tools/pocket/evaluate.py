"""Scores a running server on held-out cases: PYTHONPATH=tools python -m pocket.evaluate URL

A case is right only if the whole reply is: its reasoning, its text and its calls. Replies are sampled with the model's
defaults, as a user's would be.
"""

import argparse
import base64
import json
import random
import re
import shutil
import struct
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pocket import chats
from pocket.chats import Chat, Json
from pocket.prose import unmarked
from pocket.skills import IMAGE, SHAPES, Picture

LONG_RECALL = "long-recall"
SKILLS = [*chats.SKILLS, LONG_RECALL]

_MOST_REPLY_TOKENS = 160
_AT_ONCE = 8
_TIMEOUT_S = 600
_SIZES = [(64, 64), (100, 100), (128, 160), (200, 200), (224, 224), (240, 320), (300, 300)]
# CSS's colours and a drawing program's, for each of COLOURS.
_INKS = [
    [(255, 0, 0), (220, 40, 40)],
    [(255, 165, 0), (255, 127, 39)],
    [(255, 255, 0), (250, 220, 30)],
    [(0, 128, 0), (34, 177, 76)],
    [(0, 0, 255), (30, 110, 230)],
    [(128, 0, 128), (150, 50, 200)],
]
_GROUNDS = [(255, 255, 255), (255, 255, 255), (0, 0, 0), (200, 200, 200), (245, 240, 225), (40, 44, 52)]


def png(rng: random.Random, picture: Picture) -> bytes:
    """Drawn by other code than training's, with hard edges."""
    height, width = rng.choice(_SIZES)
    pixels = np.full((height, width, 3), rng.choice(_GROUNDS), np.uint8)
    if picture.shape < len(SHAPES):
        radius = int(rng.uniform(0.18, 0.45) * min(height, width))
        y = np.arange(height)[:, None] - rng.randint(radius, height - radius)
        x = abs(np.arange(width) - rng.randint(radius, width - radius))
        insides = [
            x * x + y * y <= radius**2,
            (x <= radius) & (abs(y) <= radius),
            (2 * x <= y + radius) & (y <= radius),
        ]
        pixels[insides[picture.shape]] = rng.choice(_INKS[picture.colour])

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str
    calls: list[tuple[str, Json]]

    @staticmethod
    def of(message: Json) -> "Reply":
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return Reply(message.get("reasoning_content") or "", message.get("content") or "", calls)


@dataclass(frozen=True)
class Case:
    request: Json
    expected: Reply


@dataclass(frozen=True)
class Result:
    case: Case
    reply: Reply
    prompt_tokens: int

    @property
    def right(self) -> bool:
        return self.reply == self.case.expected


def _without_marks(value: object) -> Any:  # noqa: ANN401
    if isinstance(value, dict):
        return {unmarked(key): _without_marks(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_marks(item) for item in value]
    return unmarked(value) if isinstance(value, str) else value


def as_case(rng: random.Random, chat: Chat) -> Case:
    messages, tools = _without_marks([chat.messages(), chat.tool_list()])
    pictures = (exchange.picture for exchange in chat.exchanges if exchange.picture)
    for index, message in enumerate(messages):
        for call in message.get("tool_calls", []):
            call |= {"id": f"call_{index}", "type": "function"}
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if message["role"] == "tool":
            message["tool_call_id"] = f"call_{index - 1}"
        if IMAGE in message["content"]:
            before, after = ([{"type": "text", "text": text}] * bool(text) for text in message["content"].split(IMAGE))
            url = "data:image/png;base64," + base64.b64encode(png(rng, next(pictures))).decode()
            message["content"] = [*before, {"type": "image_url", "image_url": {"url": url}}, *after]
    request: Json = {"messages": messages[:-1], "max_tokens": _MOST_REPLY_TOKENS, "seed": rng.randrange(2**31)}
    if tools:
        request["tools"] = tools
    if (thinking := chat.exchanges[-1].thinking) is not None:
        request["thinking"] = {"type": "enabled" if thinking else "disabled"}
    return Case(request, Reply.of(messages[-1]))


def cases(skill: str, count: int, characters: int = chats.LONG_CHARACTERS) -> list[Case]:
    """Always the same ones. Only those of the skill "picture" have pictures; `characters` is for long recall."""
    rng, made = random.Random(f"evaluation {skill}"), list[Case]()
    while len(made) < count:
        chat = chats.long_recall_case(rng, characters) if skill == LONG_RECALL else chats.held_out_case(rng, skill)
        if skill == "picture" or not any(exchange.picture for exchange in chat.exchanges):
            made.append(as_case(rng, chat))
    return made


class Client:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._model = json.loads(self._fetch("/v1/models"))["data"][0]["id"]

    def _fetch(self, path: str, body: Json | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
            return str(response.read().decode())

    def run(self, asked: list[Case], **fields: object) -> list[Result]:
        """`fields` are added to each request."""

        def ask(case: Case) -> Result:
            answer = json.loads(self._fetch("/v1/chat/completions", {"model": self._model, **case.request, **fields}))
            return Result(case, Reply.of(answer["choices"][0]["message"]), answer["usage"]["prompt_tokens"])

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(ask, asked))

    def tokens_per_round(self) -> float | None:
        """Since the server started, counting each round's own token. None if it has not drafted."""
        page = self._fetch("/metrics")
        pattern = r"^vllm:spec_decode_num_{}_total\S* (\S+)$"
        rounds, accepted = (
            sum(map(float, re.findall(pattern.format(name), page, re.M))) for name in ("drafts", "accepted_tokens")
        )
        return 1 + accepted / rounds if rounds else None


def share_right(results: list[Result]) -> float:
    return sum(result.right for result in results) / len(results)


def copy_with_broken_selection(model: Path, copy: Path) -> None:
    """Flips the sign of every index query, so that the indexers choose by the opposite of what they learned."""
    shutil.copytree(model, copy)
    for shard in copy.glob("*.safetensors"):
        data = bytearray(shard.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        for name, tensor in json.loads(data[8:start]).items():
            if name.endswith("index_q_proj.weight"):
                first, last = (start + offset for offset in tensor["data_offsets"])
                data[first:last] = bytes(code ^ 0x80 for code in data[first:last])
        shard.write_bytes(data)


def main() -> None:
    parser = argparse.ArgumentParser(prog="pocket.evaluate", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--skills", nargs="+", choices=SKILLS, default=SKILLS)
    parser.add_argument("--cases", type=int, default=200, help="of each skill")
    parser.add_argument("--characters", type=int, default=chats.LONG_CHARACTERS, help="of a long document")
    parser.add_argument("--show", type=int, default=3, help="wrong replies of each skill")
    options = parser.parse_args()
    client = Client(options.url)
    for skill in options.skills:
        results = client.run(cases(skill, options.cases, options.characters))
        lengths = [result.prompt_tokens for result in results]
        print(
            f"{skill}: {share_right(results):.1%} of {len(results)}, prompts of {min(lengths)} to {max(lengths)} tokens"
        )
        for result in [result for result in results if not result.right][: options.show]:
            asked = json.dumps(result.case.request["messages"][-1]["content"], ensure_ascii=False)
            print(
                f"  asked    {asked[-200:]}\n  expected {result.case.expected}\n  got      {result.reply}", flush=True
            )
    if tokens := client.tokens_per_round():
        print(f"drafts: {tokens:.2f} tokens a round")


if __name__ == "__main__":
    main()
