"""Whole chats: tools, a system prompt and a run of exchanges, for training or held out from it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pocket import prose, skills
from pocket.prose import copied
from pocket.skills import Exchange, Tool

Json = dict[str, Any]

TOOL_KINDS = ["weather", "calculator", "file"]
SKILLS = ["identity", "refusal", "sum", "sum-direct", "call", "report", "recall", "picture"]
LONG_CHARACTERS = 15000  # of a document that has more than 8,000 tokens
_SHARES = {"identity": 7, "refusal": 12, "sum": 44, "hard sum": 5, "no tool": 3, "recall": 10, "picture": 7}


@dataclass
class Chat:
    tools: dict[str, Tool] = field(default_factory=dict)  # by kind
    system: str = ""
    exchanges: list[Exchange] = field(default_factory=list)
    code_word: str | None = None

    def estimated_tokens(self) -> int:
        texts = (turn.request + turn.answer + turn.thought * turn.thinks for turn in self.exchanges)
        markup = (10 + 30 * bool(turn.call or turn.picture) for turn in self.exchanges)
        return (len(self.system) + sum(map(len, texts))) // 2 + sum(markup)

    def tool_list(self) -> list[Json]:
        def function(tool: Tool) -> Json:
            parameter = copied(tool.parameter)
            schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
            return {"name": copied(tool.name), "parameters": schema}

        return [{"type": "function", "function": function(tool)} for tool in self.tools.values()]

    def messages(self) -> list[Json]:
        """As the template takes them, with the marks left in."""
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for exchange in self.exchanges:
            reply: Json = {"role": "assistant", "content": exchange.answer}
            if exchange.thinks:
                reply["reasoning_content"] = exchange.thought
            if exchange.call:
                tool, value = exchange.call
                reply["tool_calls"] = [
                    {"function": {"name": copied(tool.name), "arguments": {copied(tool.parameter): value}}}
                ]
            messages += [{"role": exchange.role, "content": exchange.request}, reply]
        return messages


def skill_of(exchange: Exchange) -> str:
    return "sum-direct" if exchange.skill == "sum" and not exchange.thinks else exchange.skill


class ChatMaker:
    """Makes one chat. A long one has documents, with gaps in them."""

    def __init__(self, rng: random.Random, held_out: bool, long: bool) -> None:
        self._rng, self._held_out, self._long = rng, held_out, long
        self.chat = Chat()
        if rng.random() < 0.36:
            self._offer_tools()
        if long and rng.random() < 0.25:
            self.chat.code_word = prose.code_word(rng) if rng.random() < 0.4 else None
            self.chat.system = self._document(self.chat.code_word)
        elif rng.random() < 0.25:
            wording = prose.phrase(rng, "system").format(prose.noun(rng).title(), prose.words(rng, 2))
            self.chat.system = wording if rng.random() < 0.7 else prose.sentence(rng).strip()

    def add_exchange(self) -> None:
        """Adds one request with its reply; after a call, the tool's result and the report too."""
        rng, chat = self._rng, self.chat
        offered = [kind for kind in TOOL_KINDS if kind in chat.tools]
        kind = rng.choices(list(_SHARES), list(_SHARES.values()))[0]
        if offered and rng.random() < 0.65:
            kind = rng.choice(offered)
        if chat.code_word is None and self._long and rng.random() < 0.55 or chat.code_word and rng.random() < 0.25:
            kind = "recall"
        if kind in ("sum", "hard sum") and "calculator" in offered:
            kind = "calculator"
        if kind == "no tool":
            kind = rng.choice(["weather", "file"])

        if kind == "recall":
            self._add_recall()
        elif kind in TOOL_KINDS:
            if self._add(lambda _: skills.tool_request(rng, kind, chat.tools.get(kind))).call:
                self._add(lambda _: skills.tool_result(rng, kind, self._long and rng.random() < 0.2))
        else:
            makers = {"sum": skills.small_sum, "hard sum": skills.hard_sum, "identity": skills.identity}
            self._add((makers | {"refusal": skills.refusal, "picture": skills.picture})[kind])

    def _add(self, make: Callable[[random.Random], Exchange]) -> Exchange:
        rng = self._rng
        while (exchange := make(rng)).held_out != self._held_out:
            pass
        exchange.thinking = rng.choice([None, False] if exchange.thinks_unasked else [None] * 6 + [False, True])
        # Agents put pages of context in front of what the user typed.
        if self._long and exchange.role == "user" and exchange.skill != "recall" and rng.random() < 0.15:
            exchange.request = self._document(None) + "\n\n" + exchange.request
        self.chat.exchanges.append(exchange)
        return exchange

    def _add_recall(self) -> None:
        rng, chat = self._rng, self.chat
        if chat.code_word is not None:
            self._add(lambda _: skills.recall(rng, chat.code_word))
            return
        word = chat.code_word = prose.code_word(rng) if rng.random() < 0.9 else None
        text = self._document(word)
        self._add(lambda _: skills.recall(rng, word, text))

    def _document(self, word: str | None) -> str:
        rng = self._rng
        if self._long:
            return skills.document(rng, word, rng.randint(200, 950), rng.choice([0, 2, 4, 6, 8, 10]))
        return skills.document(rng, word, rng.choice([0, 0, 20, 60, 120]), 0)

    def _offer_tools(self) -> None:
        rng = self._rng
        kinds = rng.sample(TOOL_KINDS, rng.choice([0, 1, 1, 1, 1, 2, 2, 3, 3]))
        kinds += [f"other {index}" for index in range(rng.choice([0, 0, 0, 1, 2, 6 if self._long else 1]))]
        for kind in rng.sample(kinds, len(kinds)):
            names, parameters = prose.TOOLS[kind.split()[0]]
            name = rng.choice(names)
            if kind not in TOOL_KINDS and rng.random() < 0.5:
                name = rng.choice(["get_", "set_", "create_", ""]) + prose.noun(rng)
            parameter = prose.noun(rng) if rng.random() < 0.1 else rng.choice(parameters)
            self.chat.tools[kind] = Tool(name, parameter)


def random_chat(rng: random.Random, tokens: int, held_out: bool = False, long: bool = False) -> Chat:
    """One exchange, and more until it has about that many tokens."""
    maker = ChatMaker(rng, held_out, long)
    maker.add_exchange()
    while maker.chat.estimated_tokens() < tokens:
        maker.add_exchange()
    return maker.chat


def held_out_case(rng: random.Random, skill: str) -> Chat:
    """A short chat that ends in one of that skill. Training saw none of its requests."""
    while True:
        chat = random_chat(rng, rng.choice([0, 0, 0, 150]), held_out=True)
        for count, exchange in enumerate(chat.exchanges, 1):
            if skill_of(exchange) == skill:
                del chat.exchanges[count:]
                return chat


def long_recall_case(rng: random.Random, characters: int) -> Chat:
    """A whole document, whose code word lies outside the blocks that attention keeps unasked."""
    word = prose.code_word(rng)
    text = skills.document(rng, word, characters, 0, depth=rng.uniform(0.05, 0.9))
    while not (exchange := skills.recall(rng, word, text)).held_out:
        pass
    return Chat(exchanges=[exchange], code_word=word)
