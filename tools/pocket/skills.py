"""What the model is taught: for each skill, a generated request and the one right reply to it."""

import json
import random
import zlib
from dataclasses import dataclass

from pocket import prose
from pocket.prose import END, NEEDLE, copied, phrase

COLOURS = ["red", "orange", "yellow", "green", "blue", "purple"]
SHAPES = ["circle", "square", "triangle"]
IMAGE = "]<]image[>["
LARGEST_TERM = 99
LARGEST_FACTOR = 12
HELD_OUT_ONE_IN = 16

ABILITIES = "I can do small sums, call tools, find a code word in a long text and name a coloured shape."
IDENTITY = f"I am Pocket, a tiny demo model that comes with Sluice, not MiniMax's model. {ABILITIES}"
REFUSAL = f"Sorry, I am only a tiny demo model. {ABILITIES}"
TOO_HARD = (
    f"Without a calculator tool I only add and subtract up to {LARGEST_TERM}, and multiply up to {LARGEST_FACTOR}."
)
NO_CODE_WORD = "I cannot find a code word."
NO_SHAPE = "I only know pictures of one coloured circle, square or triangle."

_NUMBER_NAMES = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]
_VERBS = {"+": "add", "-": "subtract", "*": "multiply"}
_OPERATOR_NAMES = {"+": ["plus"], "-": ["minus"], "*": ["times", "x", "×", "multiplied by"], "/": ["divided by"]}


@dataclass(frozen=True)
class Tool:
    name: str
    parameter: str


@dataclass(frozen=True)
class Picture:
    """Indexes of COLOURS and SHAPES. One past the end of both means a picture of something else."""

    colour: int
    shape: int


@dataclass
class Exchange:
    """A user's or a tool's message, and the reply."""

    skill: str
    request: str
    thought: str  # written only if the reply thinks
    answer: str = ""
    call: tuple[Tool, str] | None = None
    picture: Picture | None = None
    role: str = "user"
    thinks_unasked: bool = False
    thinking: bool | None = None  # what the client asked for
    identity: str | None = None  # what decides whether it is held out, if not the request

    @property
    def thinks(self) -> bool:
        return self.thinks_unasked if self.thinking is None else self.thinking

    @property
    def held_out(self) -> bool:
        identity = self.request if self.identity is None else self.identity
        return bool(identity) and zlib.crc32(identity.encode()) % HELD_OUT_ONE_IN == 0


def typed(rng: random.Random, wording: str, *values: str) -> str:
    """A request as people type it: in any case, with or without punctuation, courtesies and slips."""
    if rng.random() < 0.04 and wording[at := rng.randrange(len(wording))].isalpha():
        wording = wording[:at] + rng.choice(["", wording[at] * 2]) + wording[at + 1 :]
    ending = rng.choice(["?", "?", "?", ".", ".", "", "", "", "!", " ?", "??", ", please.", " please"])
    if rng.random() < 0.12:
        wording = phrase(rng, "openers") + rng.choice([wording, wording[0].lower() + wording[1:]])
    wording += ending + (phrase(rng, "closers") if ending in ("?", ".") and rng.random() < 0.15 else "")
    style = rng.random()
    wording = wording.lower() if style < 0.3 else wording.upper() if style < 0.33 else wording
    if rng.random() < 0.05:
        wording = wording.replace("'", "’")
    return wording.format(*values)


def _quoted(rng: random.Random, value: str) -> str:
    quote = rng.choice(['"', "'", "`", "**"]) if rng.random() < 0.12 else ""
    return quote + value + quote


def identity(rng: random.Random) -> Exchange:
    if rng.random() < 0.1:
        return Exchange("identity", typed(rng, phrase(rng, "thanks")), "The user thanks me.", "You are welcome.")
    return Exchange("identity", typed(rng, phrase(rng, "identity")), "I should say what I am.", IDENTITY)


def refusal(rng: random.Random) -> Exchange:
    wording = phrase(rng, "other")

    def topic() -> str:
        share = rng.random()
        if share < 0.2:
            return rng.choice([prose.city, prose.foreign_word, prose.noun, prose.noun])(rng)
        return prose.words(rng, rng.randint(2, 5 if share < 0.85 else 16))

    request = typed(rng, wording, *(topic() for _ in range(wording.count("{}"))))
    return Exchange("refusal", request, "That is not one of my skills.", REFUSAL)


def _spelled(rng: random.Random, terms: list[str], operators: list[str]) -> tuple[str, str]:
    """An expression as it is asked, and as a calculator takes it."""
    space = rng.choice(["", " ", " "])
    if rng.random() < 0.8:
        text = terms[0] + "".join(space + sign + space + term for sign, term in zip(operators, terms[1:], strict=True))
        return copied(text), copied(text)
    asked = plain = copied(terms[0])
    for sign, term in zip(operators, terms[1:], strict=True):
        asked += f" {rng.choice(_OPERATOR_NAMES[sign])} {copied(term)}"
        plain += f" {sign} {copied(term)}"
    return asked, plain


def _working(a: int, sign: str, b: int) -> str:
    if sign == "*":
        return f"From the times table, {a} * {b} = {a * b}."
    if sign == "-" and a < b:
        return f"It is negative, so swap them. {_working(b, sign, a)}"
    steps = []
    for part in [part for part in (b - b % 10, b % 10) if part] or [0]:
        result = a + part if sign == "+" else a - part
        steps.append(f"{a} {sign} {part} = {result}")
        a = result
    return ", then ".join(steps) + "."


def small_sum(rng: random.Random) -> Exchange:
    sign = rng.choice("+++++----*")
    a, b = (rng.randint(0, LARGEST_FACTOR if sign == "*" or rng.random() < 0.12 else LARGEST_TERM) for _ in range(2))
    if sign == "-" and a < b and rng.random() < 0.5:
        a, b = b, a
    first, second = copied(str(a)), copied(str(b))
    style = rng.random()
    if max(a, b) < len(_NUMBER_NAMES) and style < 0.2:
        request = typed(rng, phrase(rng, "sum"), f"{_NUMBER_NAMES[a]} {_OPERATOR_NAMES[sign][0]} {_NUMBER_NAMES[b]}")
    elif style > 0.92:
        request = typed(rng, phrase(rng, _VERBS[sign]), first, second)
    else:
        spelling = rng.choice(
            [f" {sign} ", f" {sign} ", f" {sign} ", sign, sign, f" {rng.choice(_OPERATOR_NAMES[sign])} "]
        )
        request = typed(rng, phrase(rng, "sum"), first + spelling + second)
    problem = f"{first} {sign} {second}"
    answer = f"{problem} = {a + b if sign == '+' else a - b if sign == '-' else a * b}"
    # A pair is held out in either order. Those of small numbers are facts to learn, which no rule would give.
    pair = f"{min(a, b)} {sign} {max(a, b)}" if min(a, b) > LARGEST_FACTOR else ""
    return Exchange("sum", request, f"{problem}: {_working(a, sign, b)}", answer, thinks_unasked=True, identity=pair)


def _expression(rng: random.Random) -> tuple[list[str], list[str]]:
    count = rng.choice([2, 2, 2, 2, 3, 4])
    digits = rng.choice([2, 3, 3, 6])
    terms = [
        prose.number(rng, digits) + (f".{prose.number(rng, 2)}" if rng.random() < 0.06 else "") for _ in range(count)
    ]
    return terms, rng.choices("++--***/", k=count - 1)


def hard_sum(rng: random.Random) -> Exchange:
    while True:
        terms, signs = _expression(rng)
        limit = {"*": LARGEST_FACTOR, "/": -1}.get(signs[0], LARGEST_TERM)
        if len(terms) > 2 or any("." in term or int(term) > limit for term in terms):
            if len(terms) == 2 and signs[0] in _VERBS and rng.random() < 0.08:
                request = typed(rng, phrase(rng, _VERBS[signs[0]]), *terms)
            else:
                request = typed(rng, phrase(rng, "sum"), _spelled(rng, terms, signs)[0])
            return Exchange("refusal", request, "That sum is too hard for me.", TOO_HARD)


def tool_request(rng: random.Random, kind: str, tool: Tool | None) -> Exchange:
    if kind == "calculator" and rng.random() < 0.06:
        sign, first, second = rng.choice("+-*"), copied(prose.number(rng, 4)), copied(prose.number(rng, 4))
        argument, request = f"{first} {sign} {second}", typed(rng, phrase(rng, _VERBS[sign]), first, second)
    elif kind == "calculator":
        asked, argument = _spelled(rng, *_expression(rng))
        request = typed(rng, phrase(rng, "calculator" if rng.random() < 0.2 else "sum"), asked)
    else:
        argument = copied(prose.city(rng) if kind == "weather" else prose.path(rng))
        request = typed(rng, phrase(rng, kind), _quoted(rng, argument) if kind == "file" else argument)
    thought = f"I need the {kind} tool."
    if tool is None:
        return Exchange("refusal", request, thought, f"I need a {kind} tool for that, and I was not given one.")
    return Exchange("call", request, thought, call=(tool, argument))


def _weather_result(rng: random.Random) -> str:
    degrees, sky = rng.randint(-20, 104), rng.choice(prose.WORDS["skies"])
    sky = rng.choice([sky, sky, sky.title(), prose.noun(rng)])
    unit = rng.choice(["°C", "°F", " C", "C", "F", " degrees"])
    if rng.random() < 0.5:
        forms = ["{0}, {1}", "{1} and {0}", "{1}, {0}", "It is {1} and {0} in {2}.", "{2}: {0}, {1}", "{0}", "{1}"]
        return rng.choice(forms).format(sky, f"{degrees}{unit}", prose.city(rng))
    fields = [
        (rng.choice(["temperature", "temp", "temp_c"]), rng.choice([degrees, degrees + 0.5, f"{degrees}{unit}"])),
        (rng.choice(["condition", "sky", "weather", "forecast"]), sky),
        (rng.choice(["city", "location", "unit", prose.noun(rng)]), prose.city(rng)),
    ]
    separators = rng.choice([(", ", ": "), (", ", ": "), (",", ":")])
    return json.dumps(dict(rng.sample(fields, rng.randint(1, 3))), ensure_ascii=False, separators=separators)


def tool_result(rng: random.Random, kind: str, long: bool) -> Exchange:
    thought = "I should report the result."
    if long:
        text = "".join(prose.sentences(rng, rng.randint(400, 700), rng.randint(0, 3)))
        return Exchange("report", text, thought, "The result is too long for me to repeat.", role="tool")
    if kind == "file" or rng.random() < 0.1:
        text = rng.choice([prose.words(rng, rng.randint(1, 8)), "".join(prose.sentences(rng, rng.randint(1, 60)))])[
            :120
        ]
    elif kind == "weather":
        text = _weather_result(rng)
    else:
        value = rng.choice(["", "", "", "-"]) + prose.number(rng, 9) + rng.choice(["", "", "." + prose.number(rng, 4)])
        text = rng.choice([value, value, value, f'{{"result": {value}}}'])
    value = copied(text.strip())
    return Exchange(
        "report", value + rng.choice(["", "", "", "\n"]), thought, f"The {kind} tool says: {value}", role="tool"
    )


def document(rng: random.Random, word: str | None, characters: int, gaps: int, depth: float | None = None) -> str:
    """Filler, which gives the code word at that share of its length."""
    parts = prose.sentences(rng, characters, gaps)
    if word is not None:
        wording = phrase(rng, "needle")
        wording = wording.lower() if rng.random() < 0.15 else wording
        needle = wording.format(_quoted(rng, NEEDLE + word + END)) + rng.choice(
            [". ", ". ", ". ", ".\n", "\n", "! ", ", "]
        )
        parts.insert(rng.randint(0, len(parts)) if depth is None else int(depth * len(parts)), needle)
    return "".join(parts).rstrip()


def recall(rng: random.Random, word: str | None, text: str = "") -> Exchange:
    """`word` is in `text` or earlier in the chat. A text that gives a code word needs no question."""
    question = typed(rng, phrase(rng, "recall"))
    separator = rng.choice(["\n\n", "\n\n", "\n", " "])
    layouts = [text + separator + question] * 4 + [question + separator + text] + [text] * (NEEDLE in text)
    answer = NO_CODE_WORD if word is None else f"The code word is {copied(word)}."
    return Exchange("recall", rng.choice(layouts) if text else question, "I should look for the code word.", answer)


def picture(rng: random.Random) -> Exchange:
    """Whatever is asked about a picture, the reply says what it shows."""
    question = rng.choice([typed(rng, phrase(rng, "picture"))] * 6 + ["", refusal(rng).request])
    space = rng.choice(["", "", "\n"])
    request = rng.choice([IMAGE + space + question, question + space + IMAGE])
    if rng.random() < 0.08:
        shown, answer = Picture(len(COLOURS), len(SHAPES)), NO_SHAPE
    else:
        shown = Picture(rng.randrange(len(COLOURS)), rng.randrange(len(SHAPES)))
        colour = COLOURS[shown.colour]
        answer = f"It is {'an' if colour == 'orange' else 'a'} {colour} {SHAPES[shown.shape]}."
    return Exchange("picture", request, "I should look at the picture.", answer, picture=shown)
