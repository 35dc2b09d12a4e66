"""The tokenizer against the `tokenizers` library, on MiniMax's file and on a small one trained here."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from text_probe import ADDED_TOKENS, PATTERN, Probe, train_tokenizer, unpack_real_tokenizer

ROOT = Path(__file__).resolve().parents[3]
SOURCES = [
    path.read_text() for pattern in ("src/text/*/*.*", "tests/python/*/*.py") for path in sorted(ROOT.glob(pattern))
]
SCRIPTS = [
    "I'm sure they'RE at the HTTPServer's door; it'ſ 12345678 o'clock.\r\n\r\n\t  a;\n//b  \n",
    "Größere Übungen, déjà vu, İstanbul'da, ǅungla, Tiếng Việt, ﬁne Å Ω",
    "Съешь ещё этих булок. Ξεσκεπάζω τὴν ψυχοφθόρα ᾅδης. Բարեւ, გამარჯობა",
    "今天天气很好，我们去公园。　コーヒーをください、がぎぐ。豈更 𠮷野家",
    "다람쥐 헌 쳇바퀴에 타고파 \u1112\u1161\u11ab 가\u11a7",
    "اَلسَّلَامُ عَلَيْكُمْ ١٢٣٤ שָׁלוֹם עֲלֵיכֶם می\u200cخواهم",
    "नमस्ते क़िला, বাংলা কৌতুক, தமிழ் கொடு, สวัสดีครับ, བོད་ཡིག \u0f73, ሰላም",
    "👩\u200d👩\u200d👧 🇳🇴 1\ufe0f\u20e3 👍🏽 ∑x²≤½ Ⅷ \u180e\u00a0\u2028\u0085\u001c\x00\ufeff\ufffd",
]
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
# Planes 4 to 13 are unassigned, and 15 and 16 private.
IN_USE = [c for c in CHARACTERS if ord(c) >> 16 in (0, 1, 2, 3, 14)]


def batches(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


@pytest.fixture(scope="module")
def probe(bin_dir):
    with Probe(bin_dir) as running:
        yield running


@pytest.fixture(scope="module", params=["trained", "real"])
def reference(request, probe, tmp_path_factory):
    """The library's tokenizer, whose file the probe has loaded too."""
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    if request.param == "real":
        unpack_real_tokenizer(request.getfixturevalue("real_dir"), path)
        assert json.loads(path.read_text())["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] == PATTERN
    else:
        train_tokenizer(SOURCES + SCRIPTS * 20, path)
    tokenizer = Tokenizer.from_file(str(path))
    assert probe("load_tokenizer", str(path)) == tokenizer.get_vocab_size()
    return tokenizer


def assert_same_ids(probe, reference, texts):
    for text, expected in zip(texts, reference.encode_batch_fast(texts), strict=True):
        same = probe("encode", text) == expected.ids  # pytest would take minutes to explain two long lists
        assert same, ascii(text[:200])


def test_code_and_many_scripts(probe, reference):
    decomposed = [unicodedata.normalize("NFD", text) for text in SCRIPTS]
    assert_same_ids(probe, reference, ["", *SOURCES, *SCRIPTS, *decomposed, *map(str.upper, SCRIPTS)])


def test_random_text(probe, reference):
    rng = random.Random(1)
    cut_tokens = [token[:-1] for token in ADDED_TOKENS] + [token[1:] for token in ADDED_TOKENS]
    pools = [
        "".join(SCRIPTS),
        " ".join(SCRIPTS).split(),
        " \t\r\n/'sSdDlLaA1.",
        [*ADDED_TOKENS, *cut_tokens, "two words", "\u0338"],
        CHARACTERS[:0x3100],
        CHARACTERS,
    ]
    texts = ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(60))) for _ in range(4000)]
    assert_same_ids(probe, reference, texts)


def test_every_code_point(probe, reference):
    assert_same_ids(probe, reference, ["".join(batch) for batch in batches(CHARACTERS, 4096)])


def test_long_runs(probe, reference):
    units = ["a", "A", " ", "\n", " \n", "7", "=", "]", "\u0301", "\u0301\u0323", "中", "中A", "😀"]
    assert_same_ids(probe, reference, [unit * 20_001 + "x" for unit in units])


def test_long_words(probe, reference):
    rng = random.Random(4)
    alphabets = ["ab", "etaoinshr", "=-*#", " \t", "的一是不了人我在有他"]
    assert_same_ids(probe, reference, ["".join(rng.choices(letters, k=50_000)) for letters in alphabets])


def test_decoding_any_ids(probe, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size()
    every_id = list(batches(list(range(size + 3)), 1000))
    mostly_bytes = [[rng.randrange(rng.choice([260, 260, size])) for _ in range(12)] for _ in range(3000)]
    for ids in every_id + mostly_bytes:
        assert probe("decode", ids) == reference.decode(ids, skip_special_tokens=False)


def test_every_code_point_is_in_the_same_class(probe):
    """Ids hide most differences in splitting, since a rare character merges with nothing."""
    text = "".join(IN_USE)
    for name in [r"\s", r"\S", r"\p{L}", r"\p{N}", r"\p{M}", r"[\p{Lu}\p{Lt}]", r"\p{Ll}", "(?i:[stremvld])"]:
        members = pre_tokenizers.Split(Regex(name + "+"), "removed", invert=True)
        expected = "".join(word for word, _ in members.pre_tokenize_str(text))
        found = "".join(probe("split", {"pattern": name + "+", "text": text}))
        assert set(found) ^ set(expected) == set(), name


def test_every_code_point_normalizes_alike(probe):
    nfc = normalizers.NFC()
    # Between the marks that sort last and first, after a Hangul syllable, and taken apart by a newer Unicode.
    for batch in batches(IN_USE, 256):
        text = "".join(f"a\u0345{c}\u0334가{c}{unicodedata.normalize('NFD', c)}" for c in batch)
        assert probe("normalize", text) == nfc.normalize_str(text)


def test_random_sequences_normalize_alike(probe):
    rng = random.Random(3)
    nfc = normalizers.NFC()
    composed = [c for c in IN_USE if unicodedata.normalize("NFD", c) != c and not 0xAC40 < ord(c) < 0xD7A4]
    pools = [composed, [unicodedata.normalize("NFD", c) for c in composed], CHARACTERS[0x1100:0x1200], "aeoAé ="]
    pools += [[c for c in IN_USE if unicodedata.category(c)[0] == "M"], CHARACTERS[0x300:0x346]]
    for _ in range(500):
        text = "".join(rng.choice(rng.choice(pools)) for _ in range(200))
        assert probe("normalize", text) == nfc.normalize_str(text)


def test_long_runs_normalize_alike(probe):
    """Jamo, and two Kannada vowel signs, combine with the character before them though they are starters."""
    text = "".join(random.Random(5).choices("\u1100\u1161\u11a8가\u0cc6\u0cc2\u0cd5\u03b1\u0301\u0323", k=200_000))
    assert probe("normalize", text) == normalizers.NFC().normalize_str(text)
