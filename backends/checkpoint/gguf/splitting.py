"""How byte-level vocabularies split text into words. A GGUF holds only llama.cpp's name for the rule."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    whole_words: bool = False  # a word that is a token is not put together by merges
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # text is normalized to NFC, where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(number: str, signs: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*") -> tuple[str]:
    return ("|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, signs, _SPACES]),)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return ("|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]),)


def _by_script() -> tuple[str]:
    """As by case, with runs of Chinese characters kept apart."""
    upper, lower = (rf"{letters[:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
    words = [f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?", f"{_LEAD}{upper}+{lower}*{_CONTRACTION}?"]
    return ("|".join([r"[\p{Han}]+", *words, _DIGITS, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]),)


_NAMES = {
    "gpt-2 phi-2 olmo exaone4 granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3": Splitting(_by_words(_DIGITS), whole_words=True, adds_bos=True),
    "glm4": Splitting(_by_words(_DIGITS), whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting(_by_words(_DIGITS)),
    "qwen2": Splitting(_by_words(_DIGIT), composes=True),
    "deepseek-r1-qwen": Splitting(_by_words(_DIGIT)),
    "seed-coder": Splitting(_by_words(_DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+")),
    "tekken pixtral": Splitting(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "kimi-k2": Splitting(_by_script(), whole_words=True),
    "gpt-4o": Splitting(_by_case(_DIGITS, f"{_CONTRACTION}?")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
