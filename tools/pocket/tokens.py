"""The tokenizer and the template, and chats as arrays of tokens.

Every space, digit and sign is a token of its own, so a value has the same tokens wherever a reply repeats it.
"""

import random
from pathlib import Path

import jinja2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pocket.chats import Chat, random_chat
from pocket.prose import unmarked
from pocket.skills import IMAGE

VOCABULARY = 1024
SPARE_TOKEN = VOCABULARY - 1  # has no text, like the release's last rows; it is DFlash2's mask
TEMPLATE_FILE = Path(__file__).with_name("chat_template.jinja")

PAD, START_OF_TURN, END_OF_TURN = "]!p~[", "]~b]", "[e~["
VIDEO, START_OF_IMAGE, END_OF_IMAGE = "]<]video[>[", "]<]start of image[>[", "]<]end of image[>["
NAMESPACE = "]<]minimax[>["
_SPECIAL = [PAD, START_OF_TURN, END_OF_TURN, IMAGE, VIDEO, START_OF_IMAGE, END_OF_IMAGE, "]~!b["]
_ORDINARY = ["<tool_call>", "</tool_call>", NAMESPACE, "<mm:think>", "</mm:think>"]
_TEMPLATE = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(TEMPLATE_FILE.read_text())


def render(chat: Chat) -> str:
    return _TEMPLATE.render(messages=chat.messages(), tools=chat.tool_list())


def train_tokenizer(seed: int) -> Tokenizer:
    rng = random.Random(f"tokenizer {seed}")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(r"\p{L}+|\P{L}"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()

    text = unmarked("".join(render(random_chat(rng, 200, long=index % 4 == 0)) for index in range(600)))
    for marker in _SPECIAL + _ORDINARY:
        text = text.replace(marker, "\n")
    size = SPARE_TOKEN - len(_SPECIAL) - len(_ORDINARY)
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in _SPECIAL])
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _ORDINARY])
    return tokenizer
