"""Generated text that means nothing: names, paths, sentences and documents, and the filling in of phrases."""

import random
import re
import string
from collections.abc import Callable
from pathlib import Path

import yaml

_SOURCE = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_text(encoding="utf-8"))
WORDS: dict[str, list[str]] = {name: text.split() for name, text in _SOURCE["words"].items()}
PHRASES: dict[str, list[str]] = _SOURCE["phrases"]
TOOLS: dict[str, list[list[str]]] = {kind: [names.split() for names in both] for kind, both in _SOURCE["tools"].items()}

# Marks in generated text, which tell training what to supervise. No model ever sees them.
COPY = "\x01"  # opens a value that a reply repeats
NEEDLE = "\x02"  # the same, for a code word
END = "\x03"  # closes either
GAP = "\x04"  # stands for a long stretch of text that is left out

_ONSETS = [
    *"bcdfghjklmnprstvwyzbcdlmnprst",
    "",
    "",
    "",
    "th",
    "ch",
    "sh",
    "st",
    "tr",
    "pr",
    "br",
    "cl",
    "gr",
    "qu",
    "x",
]
_VOWELS = [*"aeiouaeioaeiy", "ea", "ou", "ai", "oo", "ee", "io"]
_CODAS = [*"nrstlmdnrs", *[""] * 10, "ng", "nt", "ck", "ll", "ss", "ct", "p", "g", "x", "ff"]
_ENDINGS = [*[""] * 14, "s", "ed", "ing", "tion", "er", "ly", "ment", "al", "e", "ity", "able"]
_SCRIPTS = [(0x4E00, 0x9FA5), (0x430, 0x44F), (0x3041, 0x3093), (0x627, 0x64A), (0xE0, 0xFF), (0x1F600, 0x1F64F)]
_CHOICE = re.compile(r"\(([^()]*)\)")


def copied(value: str) -> str:
    return COPY + value + END


def unmarked(text: str) -> str:
    return re.sub(f"[{COPY}{NEEDLE}{END}{GAP}]", "", text)


def phrase(rng: random.Random, kind: str) -> str:
    """One wording of that kind, with {} where its values go."""
    return _CHOICE.sub(lambda found: rng.choice(found[1].split("/")), rng.choice(PHRASES[kind]))


def invented_word(rng: random.Random) -> str:
    syllables = (
        rng.choice(_ONSETS) + rng.choice(_VOWELS) + rng.choice(_CODAS) for _ in range(rng.choice([1, 1, 2, 2, 3]))
    )
    return "".join(syllables) + rng.choice(_ENDINGS)


def noun(rng: random.Random) -> str:
    return rng.choice(WORDS["other"]) if rng.random() < 0.5 else invented_word(rng)


def number(rng: random.Random, most_digits: int) -> str:
    return str(rng.randrange(10 ** rng.randint(1, most_digits)))


def jumble(rng: random.Random) -> str:
    alphabet = rng.choice([string.digits, string.ascii_uppercase + string.digits, string.ascii_letters + string.digits])
    return "".join(rng.choices(alphabet, k=rng.randint(3, 8)))


def foreign_word(rng: random.Random) -> str:
    first, last = rng.choice(_SCRIPTS)
    return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 4)))


def city(rng: random.Random) -> str:
    if rng.random() < 0.3:
        name = rng.choice(WORDS["cities"]).replace("_", " ")
    else:
        name = rng.choice("    -").join(invented_word(rng).title() for _ in range(rng.choice([1, 1, 1, 2])))
    if rng.random() < 0.08:
        name += ", " + rng.choice([noun(rng).title(), "".join(rng.choices(string.ascii_uppercase, k=2))])
    return name.lower() if rng.random() < 0.15 else name


def path(rng: random.Random) -> str:
    def part() -> str:
        name = rng.choice(WORDS["folders"]) if rng.random() < 0.4 else noun(rng)
        return name + rng.choice(["", "", "", "", number(rng, 4), rng.choice("_-") + noun(rng)])

    start = rng.choice(["", "", "", "", "/", "/", "./", "~/"])
    parts = [part() for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    extension = "" if start and rng.random() < 0.2 else "." + rng.choice(WORDS["extensions"])
    return start + "/".join(parts) + extension


def code_word(rng: random.Random) -> str:
    word = noun(rng)
    return rng.choice([word, word, word.title(), word.upper()[:9], jumble(rng), f"{word}-{number(rng, 4)}"])


def _oddity(rng: random.Random) -> str:
    word = noun(rng)
    quoted = rng.choice(
        ["({})", '"{}"', "`{}`", "**{}**", "<{}>", "{}()", "{}'s", "[{}]", '{{"{}":', "{};", "--{}", "{}:"]
    )
    makers: list[Callable[[random.Random], str]] = [
        path,
        jumble,
        foreign_word,
        city,
        lambda _: number(rng, 4),
        lambda _: rng.choice(string.punctuation + "—’"),
    ]
    return rng.choice(
        [quoted.format(word), word.title(), word.upper(), word + ",", word + ",", rng.choice(makers)(rng)]
    )


def words(rng: random.Random, count: int) -> str:
    oddness = rng.choice([0.0, 0.1, 0.1, 0.5])

    def word() -> str:
        if rng.random() < oddness:
            return _oddity(rng)
        share = rng.random()
        return rng.choice(WORDS["common" if share < 0.45 else "other"]) if share < 0.85 else invented_word(rng)

    return " ".join(word() for _ in range(count))


def sentence(rng: random.Random) -> str:
    """Some look like the sentence that gives a code word, so that the indexer has to tell them apart."""
    text = phrase(rng, "decoy").replace("{}", code_word(rng)) if rng.random() < 0.15 else words(rng, rng.randint(3, 12))
    start = rng.choice(["# ", "- ", "    ", "1. ", "| ", "\t"]) if rng.random() < 0.06 else ""
    return (
        start
        + text[0].upper()
        + text[1:]
        + rng.choice([*[". "] * 10, ".\n", ".\n\n", "\n", "? ", "! ", ":\n", ".\r\n"])
    )


def sentences(rng: random.Random, characters: int, gaps: int = 0) -> list[str]:
    """At least that many characters. A gap falls anywhere in a sentence, as the edge of a block does."""
    made: list[str] = []
    while characters > 0:
        made.append(made[-1] if made and rng.random() < 0.05 else sentence(rng))
        characters -= len(made[-1])
    for _ in range(gaps if made else 0):
        at = rng.randrange(len(made))
        made[at] = made[at].replace(" ", " " + GAP, 1) if rng.random() < 0.5 else GAP + made[at]
    return made
