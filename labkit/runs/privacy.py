"""Taking home folders and secrets out of whatever gets written, since it is written to be shared.

A secret seldom arrives as it was given: it is quoted, escaped for Python, JSON, HTML or a URL, perhaps several times
over, or cut up by colours. So a text is searched in every reading that undoes some of that, and each find is traced
back to its place in the original.
"""

import html
import os
import re
import shlex
from base64 import b64encode
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

_HIDDEN = "[hidden]"

_CREDENTIAL = r"secret|password|passwd|passphrase|(?:api|access|secret|private)_?key"
_SECRET_NAME = re.compile(rf"(?:token|{_CREDENTIAL})$", re.IGNORECASE)
# A short value is hidden only beside its name, since hiding every "1" would garble the report. A short token is a word.
_CREDENTIAL_NAME = re.compile(rf"(?:{_CREDENTIAL})$", re.IGNORECASE)
_SHORTEST_SECRET = 8
_KNOWN_SECRETS = (
    r"hf_(?<![A-Za-z0-9]hf_)[A-Za-z0-9]{20,}",  # the hub's
    r"://(?P<found>[^\s/@:]*:[^\s/]+|[\w-]{20,})@",  # user:password in a URL, or a token in their place
)

_ANY_HOME = r"/(?:home|Users)/[\w.@-]*\w"
_PATH_START = r"(?:(?<![\w.~-])|(?<=\dm))"  # the second is the end of a colour code, as in a traceback
_PATH_END = r"(?![\w-]|\.\w)"

# What quoting and wrapping put between a secret's characters, or take away: these are skipped, never matched.
_FILLER = r"""[\\'"\s+│]"""
_ELLIPSIS = r"(?:\.\.\.|…)"

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
# Escaping again doubles a backslash, so any number of them counts as one.
_ESCAPE = re.compile(
    r"""(?P<bytes>(?:%[0-9a-fA-F]{2}|(?<!\\)\\++(?:x[0-9a-fA-F]{2}|[0-3][0-7]{2}))+)
      | (?P<units>(?:(?<!\\)\\++u[0-9a-fA-F]{4})+)
      | (?<!\\)\\++(?:U(?P<point>00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(?P<letter>[nrtbf]|[^\w\s\\]))
      | &(?:\#[0-9]{1,7}|\#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});""",
    re.VERBOSE,
)
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_MOST_READINGS = 64  # of one text: %252525… has as many as it is long


def shareable(value: Any, parameters: Mapping[str, Any]) -> Any:
    """A copy of anything that JSON could hold. The `parameters` of its run may be secrets themselves."""
    given = frozenset(_secrets_in(parameters))
    patterns = _patterns(frozenset(_secrets_in(os.environ)) | given, os.path.expanduser("~"))

    def clean(item: Any, name: str = "") -> Any:
        if type(item) in (str, int) and (name, str(item)) in given:
            return _HIDDEN
        if isinstance(item, str):
            return _redact(item, patterns)
        if isinstance(item, list):
            return [clean(each, name) for each in item]
        if isinstance(item, dict):
            return type(item)({clean(key): each if _is_base64(key) else clean(each, key) for key, each in item.items()})
        return item

    return clean(value)


def shareable_command(words: list[str], parameters: list[dict[str, Any]]) -> str:
    """The `parameters` are each run's, as they were read from these words."""
    places = [place for place in range(2, len(words)) if words[place - 2] in ("-p", "--sweep")]
    settings = {place: {words[place - 1]: words[place]} for place in places}
    named = {"typed": list(settings.values()), "read": parameters}
    cleaned = shareable([settings.get(place, word) for place, word in enumerate(words)], named)
    return shlex.join(word if isinstance(word, str) else next(iter(word.values())) for word in cleaned)


def _is_base64(key: str) -> bool:
    return key.startswith("image/") and key != "image/svg+xml"


def _secrets_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each with its name, at any depth."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _secrets_in(each, name if _CREDENTIAL_NAME.search(name) else key)
    elif isinstance(value, list):
        for each in value:
            yield from _secrets_in(each, name)
    elif type(value) in (str, int) and _SECRET_NAME.search(name):
        text = str(value)
        if len(text) >= _SHORTEST_SECRET or (text and isinstance(value, str) and _CREDENTIAL_NAME.search(name)):
            yield name, text


@lru_cache(maxsize=8)
def _patterns(secrets: frozenset[tuple[str, str]], home: str) -> list[tuple[re.Pattern[str], str]]:
    """Each with its replacement. Where a pattern has the group `found`, only that is replaced."""
    hidden = set(_KNOWN_SECRETS)
    for name, text in secrets:
        if len(text) >= _SHORTEST_SECRET:
            hidden.update(_spellings(text))
        else:
            forms = "|".join(_loosely(reading.text) or re.escape(text) for reading in _readings(text))
            hidden.add(rf"{re.escape(name)}(?:{_FILLER}|[=:,]){{1,8}}(?P<found>{forms})(?!\w)")
    own = [re.escape(path) for path in {home.rstrip("/"), os.path.realpath(home)} - {"", "/"}]
    homes = f"{_PATH_START}(?:{'|'.join([*own, _ANY_HOME])}){_PATH_END}"
    return [*((re.compile(pattern), _HIDDEN) for pattern in hidden), (re.compile(homes), "~")]


def _spellings(secret: str) -> Iterator[str]:
    yield re.escape(secret)
    # Undoing a text's escapes also undoes what merely looks like one in the secret.
    for text in {line for reading in _readings(secret) for line in [reading.text, *reading.text.splitlines()]}:
        if len(text) >= _SHORTEST_SECRET and len(re.sub(_FILLER, "", text)) >= _SHORTEST_SECRET // 2:
            yield _loosely(text)

    # Tables and reprs cut long values.
    rest = rf"\S{{,{len(secret)}}}?"
    yield rf"{re.escape(secret[:_SHORTEST_SECRET])}{rest}(?={_ELLIPSIS})"
    yield rf"{_ELLIPSIS}(?P<found>{rest}{re.escape(secret[-_SHORTEST_SECRET:])})"
    # A stretch of letters and digits survives even an escaping that is unknown here, and is no word.
    stretches = re.findall(rf"[A-Za-z0-9]{{{_SHORTEST_SECRET},}}", secret)
    yield from (stretch for stretch in stretches if not stretch.isalpha() and not stretch.isdigit())

    raw = secret.encode(errors="backslashreplace")
    yield f"(?i){raw.hex()}"
    for shift in range(3):  # inside a longer text, as in HTTP's Basic, base64 has three alignments
        whole_groups = raw[shift : len(raw) - (len(raw) - shift) % 3]
        digits = b64encode(whole_groups).decode().replace("+", "[+-]").replace("/", "[/_]")
        yield rf"{digits}[\w+/-]{{,3}}={{,2}}"


def _loosely(text: str) -> str:
    return f"{_FILLER}*+".join(map(re.escape, re.sub(_FILLER, "", text)))


def _redact(text: str, patterns: list[tuple[re.Pattern[str], str]]) -> str:
    finds = [
        (*reading.in_original(*match.span(pattern.groupindex.get("found", 0))), replacement)
        for reading in _readings(text)
        for pattern, replacement in patterns
        for match in pattern.finditer(reading.text)
    ]
    pieces, done = [], 0
    for start, end, replacement in sorted(finds, key=lambda find: (find[0], -find[1], find[2])):
        if start >= done:
            pieces += [text[done:start], replacement]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


@dataclass
class _Reading:
    """A text with some of its escapes undone."""

    text: str
    parent: "_Reading | None" = None
    edits: list[tuple[int, int, int, int]] = field(default_factory=list)  # start and end here, then in the parent

    def undoing(self, pattern: re.Pattern[str], decode: Callable[[re.Match[str]], str]) -> "_Reading":
        edits: list[tuple[int, int, int, int]] = []

        def note(match: re.Match[str]) -> str:
            decoded = decode(match)
            start = match.start() + (edits[-1][1] - edits[-1][3] if edits else 0)
            edits.append((start, start + len(decoded), *match.span()))
            return decoded

        return _Reading(pattern.sub(note, self.text), self, edits)

    def in_original(self, start: int, end: int) -> tuple[int, int]:
        """A span that reaches into an escape takes all of it."""
        if self.parent is None:
            return start, end
        if index := bisect_right(self.edits, start, key=lambda edit: edit[0]):
            _, stop, old_start, old_stop = self.edits[index - 1]
            start = old_start if start < stop else old_stop + start - stop
        if index := bisect_left(self.edits, end, key=lambda edit: edit[0]):
            _, stop, _, old_stop = self.edits[index - 1]
            end = old_stop + max(end - stop, 0)
        return self.parent.in_original(start, end)


def _readings(text: str) -> Iterator[_Reading]:
    """The text itself comes first. Tags are both dropped and kept, since a secret may lie across them or in one."""
    waiting, seen = deque([_Reading(text)]), {text}
    while waiting:
        yield (reading := waiting.popleft())
        for pattern, decode in ((_COLOUR, _drop), (_TAG, _drop), (_ESCAPE, _unescape)):
            if len(seen) < _MOST_READINGS and (further := reading.undoing(pattern, decode)).text not in seen:
                seen.add(further.text)
                waiting.append(further)


def _drop(_match: re.Match[str]) -> str:
    return ""


def _unescape(match: re.Match[str]) -> str:
    if match["bytes"]:
        codes = re.findall(r"[%x](..)|\\([0-3]..)", match[0])
        raw = bytes(int(hexadecimal, 16) if hexadecimal else int(octal, 8) for hexadecimal, octal in codes)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # `ascii()` writes é as \xe9
            return raw.decode("latin-1")
    if match["units"]:
        return bytes.fromhex(re.sub(r"\\+u", "", match[0])).decode("utf-16-be", "surrogatepass")
    if match["point"]:
        return chr(int(match["point"], 16))
    return _LETTERS.get(match["letter"], match["letter"]) if match["letter"] else html.unescape(match[0])
