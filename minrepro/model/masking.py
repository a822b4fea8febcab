"""Keeps of an error message only what is known to be safe to share.

A message may quote anything: a tensor, a cell of a data set, a host or a key. No list of what looks secret can find
them all. So a word stays only if the frameworks' own messages use it (`error_words.txt`), or if the shared file
discloses it anyway, as the name of an op or a layer. A number stays only if it is a size, a limit or an error code.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from minrepro.model.messages import core_sentence, error_codes, headline, printable
from minrepro.model.program import Call, Program
from minrepro.model.tensor import Tensor

HIDDEN = "<hidden>"
_NUMBER_MARK = "#"  # as in `core_sentence`
_LONGEST_MESSAGE = 20_000
_LONGEST_SHAPE = 8
_FEWEST_TELLING_WORDS = 3

_QUOTED_SOURCE = re.compile(r'^[ \t]*File ".*\n?(?:[ \t]{4}.*\n?)*', re.MULTILINE)
_PRINTED_ARRAY = re.compile(r"\b(tensor|[aA]rray|Tensor)\(\s*[\[\d.+-][^()]*\)?")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|0x[0-9a-f]+|\d{1,3}(?:,\d{3})+", re.IGNORECASE)
_TOKEN = re.compile(r"[\w~/\\.+-](?:[\w~/\\.+@%$-]|:+(?=[\w/\\]))*(?<![.])|[^\x00-\x7f]")
_PART = re.compile(
    rf"(?P<hidden>{HIDDEN})"
    r"|(?P<amount>(?<![\w.])\d+(?:\.\d+)? ?(?:[KMGTP]i?B|bytes|ms|milliseconds)\b|(?<=allocate )\d+B\b)"
    r"|(?P<shape>(?:\b(?:shape|[sS]ize|sizes|[bcfsu]f?\d{1,3})[ :='(]{0,3})\[[\d, ?-]{0,100}\])"
    r"|(?P<function>(?<![\w/.-])(?=[\w.:]*?(?:_|::|[a-z][A-Z]))[A-Za-z_][\w.:]{0,80}(?=\())"
    r"|(?P<list>[\[(][-+\d.][-+\d.e, ]*[\])]?(?![\w.]))"
    r"""|(?P<quote>(?<!\w)b?(?:'[^\n]{0,400}?'(?!\w)|"[^\n]{0,400}?"(?!\w)))"""
    rf"|(?P<token>{_TOKEN.pattern})"
)
_SOURCE_FILE = re.compile(r"(.*/)?([\w-]+\.(?:py|cpp|cc|cuh?|h|hpp)(?::\d+){0,2}|lib[\w-]+\.so[.\d]*)")
_NAMESPACE = re.compile(r"(torch|jax|jaxlib|jnp|lax|tf|tensorflow|keras|flax|np|numpy|nn|F|aten|self|e|i)\.")
_DIMENSIONS = re.compile(r"\d+(?:x\d+)+")
_HLO_INSTRUCTION = re.compile(r"([a-z][a-z_-]*)\.\d{1,6}")  # such as `dynamic-slice.12`
_RANK = re.compile(r"\d(?:-?(?:[dD]|dim|dimensional)|st|nd|rd|th)")
_WORD = re.compile(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)(?:\d{1,3}[a-z]{0,2}(?![a-z\d]))?|\d+|[^\x00-\x7f]|[@~\\%$]")
_CLAUSE_WITH_GAPS = re.compile(rf"{HIDDEN}(?:[^:;()\[\]{{}}\n]*{HIDDEN})+")
_UNREADABLE_INPUT = re.compile(r"((?:convert string|parse|not a valid|invalid literal)[^:\n]{0,60}: )\w[^\[\n]*(?<! )")
_LABEL = re.compile(r"\s*\S+: ")  # such as `INTERNAL: ` or `conv2d(): `, before a line's own sentence
_TEXT_AFTER_COLON = re.compile(rf"(?<=: )[\w ,.!?#-]*{HIDDEN}(?:[\w ,.!?#-]*[\w.!?#])?")


@functools.cache
def _error_words() -> frozenset[str]:
    return frozenset(Path(__file__).with_name("error_words.txt").read_text().split())


def is_limit(number: int) -> bool:
    """Return whether a number is a single digit, a power of two, or one less than that."""
    size = abs(number)
    return size < 10 or size.bit_count() == 1 or (size > 100 and (size + 1).bit_count() == 1)


@dataclass(frozen=True)
class Mask:
    """What one shared file discloses anyway. A message in that file may repeat it."""

    names: frozenset[str] = frozenset()
    sizes: frozenset[int] = frozenset()
    printed: str = ""  # by a script that is shared too

    @staticmethod
    def of(tensors: Iterable[Tensor], calls: Iterable[Call]) -> Mask:
        sizes = {size for tensor in tensors for size in (*tensor.shape, *(tensor.strides or ()), tensor.elements)}
        names = {name for call in calls for name in (call.target, call.location, *(arg.name for arg in call.args))}
        return Mask(sizes=frozenset(sizes)).with_names(filter(None, names))

    @staticmethod
    def of_program(program: Program) -> Mask:
        return Mask.of(program.tensors.values(), program.calls)

    def with_names(self, texts: Iterable[str]) -> Mask:
        tokens = {token for text in texts for token in _TOKEN.findall(text)}
        parts = {part for token in tokens for part in re.split(r"[./:]", token) if not part.isdigit()}
        return replace(self, names=self.names | tokens | parts)

    def with_printed(self, text: str) -> Mask:
        return replace(self, names=self.names | set(_TOKEN.findall(text)), printed=self.printed + text)

    def is_safe_number(self, number: int) -> bool:
        return is_limit(number) or abs(number) in self.sizes

    def _is_safe_numeral(self, text: str) -> bool:
        whole = re.fullmatch(r"([-+]?\d{1,20})|(-?[01])\.0*", text)
        return text in self.names or (whole is not None and self.is_safe_number(int(whole[1] or whole[2])))

    def _is_safe_word(self, word: str) -> bool:
        is_short = len(word) == 1 and word.isascii() and word.isalnum()
        return is_short or word.lower() in _error_words() or word in self.names

    def _token(self, token: str) -> str:
        if token in self.names or _RANK.fullmatch(token):
            return token
        if _NUMBER.fullmatch(token):
            return token if self._is_safe_numeral(token) else _NUMBER_MARK
        if _DIMENSIONS.fullmatch(token):
            return token if all(map(self._is_safe_numeral, token.split("x"))) else _NUMBER_MARK
        if file := _SOURCE_FILE.fullmatch(token):
            return f".../{file[2]}" if token.count("/") > 1 else token
        if instruction := _HLO_INSTRUCTION.fullmatch(token):
            return token if self._token(instruction[1]) == instruction[1] else HIDDEN
        is_path = token.count("/") > 1 or re.match(r"/\w", token)
        is_host = re.search(r"\w\.\w", token) and not _NAMESPACE.match(token)
        is_numbered = re.search(r"[A-Za-z]-\d", token)
        if is_path or is_host or is_numbered:
            return HIDDEN
        return token if all(map(self._is_safe_word, _WORD.findall(token))) else HIDDEN

    def _list(self, text: str) -> str:
        """Return a list of sizes as it is. Of any other list, even the small numbers are data."""
        numbers = re.findall(r"[-+\d.e]+", text)
        has_commas = text.count(",") >= len(numbers) - 1
        if has_commas and len(numbers) <= _LONGEST_SHAPE and all(map(self._is_safe_numeral, numbers)):
            return text
        return re.sub(r"[-+\d.][-+\d.e, ]*(?<![, ])", _NUMBER_MARK, text)

    def knows_every_word(self, text: str) -> bool:
        """Return whether masking would leave each word and number of a text as it is."""
        return all(self._token(token) == token for token in _TOKEN.findall(text))

    def _quote(self, text: str) -> str:
        """Return a quoted name or shape. A quoted phrase is someone's text, however common its words are."""
        opening, inner, closing = re.split(r"""(?<=['"])(.*)(?=['"])""", text, maxsplit=1)
        masked = self._parts(inner)
        is_phrase = re.search(r"[A-Za-z],? +[A-Za-z]", inner) and text not in self.printed
        return f"{opening}{HIDDEN if is_phrase or HIDDEN in masked else masked}{closing}"

    def _parts(self, text: str) -> str:
        def masked(part: re.Match[str]) -> str:
            if part["list"]:
                return self._list(part[0])
            if part["quote"]:
                return self._quote(part[0])
            return self._token(part[0]) if part["token"] else part[0]

        return _PART.sub(masked, text)

    def _line(self, line: str) -> str:
        """Mask one line. Common words between unknown ones, or with them after a colon, belong to the same text."""
        masked = _CLAUSE_WITH_GAPS.sub(HIDDEN, self._parts(line))
        masked = _UNREADABLE_INPUT.sub(rf"\1{HIDDEN}", masked)
        label = _LABEL.match(masked)
        start = label.end() if label else 0
        return masked[:start] + _TEXT_AFTER_COLON.sub(HIDDEN, masked[start:])

    def _lines(self, message: str) -> str:
        text = _QUOTED_SOURCE.sub("", printable(message[:_LONGEST_MESSAGE]))
        lines = map(self._line, _PRINTED_ARRAY.sub(rf"\1({HIDDEN})", text).splitlines())
        return "\n".join(dict.fromkeys(lines)).strip()

    def text(self, message: str) -> str:
        """Return the message with `#` for each number, and `<hidden>` for each text, that is not known to be safe."""
        mask = replace(self, names=self.names | set(error_codes(message)))
        masked = mask._lines(message)
        # Without some word, another line may pass for the headline.
        return masked if could_be(masked, message) else mask._lines(headline(message))

    def title(self, title: str) -> str:
        """Mask an error that starts with its type. The name of a class is code, and no data."""
        kind, colon, message = title.partition(": ")
        return f"{kind}{colon}{self.text(message)}" if colon and kind.isidentifier() else self.text(title)


def could_be(masked: str, message: str) -> bool:
    """Return whether a message, masked or not, may be the same error as `message`."""
    ours, theirs = core_sentence(masked), core_sentence(message)
    if HIDDEN not in ours:
        return ours == theirs
    runs = [re.findall(r"[A-Za-z]+", run) for run in ours.split(HIDDEN)]
    if sum(map(len, runs)) < _FEWEST_TELLING_WORDS:  # gaps alone would fit any error
        return core_sentence(Mask()._lines(headline(message))) == ours
    first, *middle, last = ("".join(f"{word} " for word in run) for run in runs)
    rest = "".join(f"{word} " for word in re.findall(r"[A-Za-z]+", theirs))
    if not rest.startswith(first):
        return False
    rest = rest.removeprefix(first)
    for run in filter(None, middle):
        _, found, rest = rest.partition(run)
        if not found:
            return False
    return rest.endswith(last)
