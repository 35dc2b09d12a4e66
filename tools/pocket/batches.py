"""Training batches: rows of fixed length, each one chat, with what the auxiliary losses need to know about it.

A long row stands for a far longer chat. Its positions jump at each gap, so it holds pieces of many blocks at real
distances, and the indexer chooses among them as it will when serving.
"""

import functools
import math
import random
import traceback
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from pocket import prose, tokens
from pocket.chats import SKILLS, Chat, random_chat, skill_of
from pocket.skills import IMAGE

Batch = npt.NDArray[np.int32]  # [fields, tokens]

MAX_POSITIONS = 131072
NONE = -1
_BATCHES_AHEAD = 48


class Field(IntEnum):
    """TARGET, SOURCE and SKILL are about the token that follows."""

    TOKEN = 0
    POSITION = 1
    TARGET = 2  # NONE outside replies
    SOURCE = 3  # the index in the row of the token that the target repeats
    SKILL = 4  # an index of SKILLS
    NEEDLE = 5  # 1 for a code word and the token that ends it, 0 for other input, NONE in replies
    COLOUR = 6  # of a picture's rows
    SHAPE = 7


@dataclass(frozen=True)
class Rows:
    count: int
    length: int
    long: bool = False


Layout = tuple[Rows, ...]


class RowWriter:
    def __init__(self, tokenizer_file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        marks = [prose.COPY, prose.NEEDLE, prose.END, prose.GAP, tokens.START_OF_TURN, tokens.END_OF_TURN, IMAGE]
        self._marks = {self._id(mark): mark for mark in marks}
        self._ai, self._user, self._pad = self._id("ai"), self._id("user"), self._id(tokens.PAD)
        self._picture = [self._id(marker) for marker in (tokens.START_OF_IMAGE, IMAGE, tokens.END_OF_IMAGE)]

    def _id(self, text: str) -> int:
        (token,) = self._tokenizer.encode(text).ids
        return int(token)

    def row(self, rng: random.Random, chat: Chat, length: int, long: bool) -> Batch:
        """The chat, cut or padded to that length."""
        ids = self._tokenizer.encode(tokens.render(chat)).ids
        row = np.full((len(Field), max(length, len(ids)) + 1024), NONE, np.int32)
        row[Field.NEEDLE] = 0
        jumps = np.ones(row.shape[1], np.int32)
        longest_gap = rng.choice([300, 2000, 4000, 8000, 30000])
        written: list[int] = []
        values: dict[tuple[int, ...], int] = {}  # where the input gave each
        exchanges = iter(chat.exchanges)
        pictures = (exchange.picture for exchange in chat.exchanges if exchange.picture)
        reply_start, value_start, value_mark = NONE, 0, ""

        def leave_gap() -> None:
            jumps[len(written)] += int(math.exp(rng.uniform(math.log(60), math.log(longest_gap))))

        for index, token in enumerate(ids):
            mark, at = self._marks.get(token), len(written)
            if mark is None:
                written.append(token)
            elif at > length and reply_start == NONE:
                break
            elif mark in (prose.COPY, prose.NEEDLE):
                value_start, value_mark = at, mark
            elif mark == prose.END:
                value = tuple(written[value_start:])
                if reply_start == NONE:
                    values[value] = value_start
                    row[Field.NEEDLE, value_start : at + 1] = value_mark == prose.NEEDLE
                elif value in values:
                    row[Field.SOURCE, value_start - 1 : at - 1] = np.arange(len(value)) + values[value]
            elif mark == prose.GAP:
                leave_gap()
            elif mark == IMAGE:
                count, shown = rng.randint(36, 330 if long else 64), next(pictures)
                written += [self._picture[0], *[self._picture[1]] * count, self._picture[2]]
                row[Field.COLOUR, at + 1 : at + 1 + count] = shown.colour
                row[Field.SHAPE, at + 1 : at + 1 + count] = shown.shape
                if long and rng.random() < 0.5:
                    jumps[at + rng.randint(1, count // 2)] += rng.randint(100, 5000)
            elif mark == tokens.START_OF_TURN:
                if ids[index + 1] == self._ai:
                    reply_start = at + 3
                elif long and ids[index + 1] == self._user and row[Field.TARGET, at - 3] != NONE and rng.random() < 0.2:
                    leave_gap()
                written.append(token)
            else:
                written.append(token)
                if reply_start != NONE:
                    exchange = next(exchanges)
                    # The first token says whether to think. It is the server's if the client chose.
                    first = reply_start + (exchange.thinking is not None)
                    row[Field.TARGET, first - 1 : at] = written[first:]
                    row[Field.SKILL, first - 1 : at] = SKILLS.index(skill_of(exchange))
                    row[Field.NEEDLE, reply_start - 3 : at + 1] = NONE
                    reply_start = NONE

        row[Field.TOKEN] = self._pad
        row[Field.TOKEN, : len(written)] = written
        row[Field.POSITION] = np.cumsum(jumps) - 1
        return row[:, :length]


@functools.cache
def row_writer(tokenizer_file: Path) -> RowWriter:
    return RowWriter(tokenizer_file)


def make_batch(tokenizer_file: Path, layout: Layout, seed: str, held_out: bool = False) -> Batch:
    rng, writer = random.Random(seed), row_writer(tokenizer_file)
    made = []
    for rows in layout:
        for _ in range(rows.count):
            made.append(writer.row(rng, random_chat(rng, rows.length, held_out, rows.long), rows.length, rows.long))
    return np.concatenate(made, axis=1)


def stream(workers: Pool | None, tokenizer_file: Path, layout: Layout, seed: str) -> Iterator[Batch]:
    """Endless batches, which are the same however many workers make them."""
    pending = deque[AsyncResult[Batch]]()
    for step in range(2**31):
        arguments = (tokenizer_file, layout, f"{seed} {step}")
        if workers is None:
            yield make_batch(*arguments)
            continue
        # A rare fault in the data should cost a batch, not the run.
        pending.append(workers.apply_async(make_batch, arguments, error_callback=traceback.print_exception))
        if len(pending) == _BATCHES_AHEAD:
            made = pending.popleft()
            made.wait()
            if made.successful():
                yield made.get()
