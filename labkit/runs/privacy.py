"""Taking home folders and access tokens out of whatever gets written, since it is written to be shared."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

_HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(r"(token|secret|password|passwd|(api|access|secret|private)_?key)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # hiding every "1" or "true" would only garble the report
_KNOWN_SECRETS = (r"\bhf_[A-Za-z0-9]{20,}", r"(?<=://)[^\s/@:]+:[^\s/@]+(?=@)")  # the hub's, and user:password in a URL

_ANY_HOME = r"/(?:home|Users)/[\w.@-]*\w"
_PATH_START = r"(?:(?<![\w.~-])|(?<=\dm))"  # the second is the end of a colour code, as in a traceback
_PATH_END = r"(?![\w-]|\.\w)"


def shareable(value: Any, parameters: Mapping[str, Any]) -> Any:
    """A copy of anything that JSON could hold. The `parameters` of its run may be secrets themselves."""
    named = [*os.environ.items(), *parameters.items()]
    texts = {text for name, text in named if _SECRET_NAME.search(name) and isinstance(text, str)}
    literals = [re.escape(text) for text in sorted(texts, key=len, reverse=True) if len(text) >= _SHORTEST_SECRET]
    secrets = re.compile("|".join([*literals, *_KNOWN_SECRETS]))

    home = os.path.expanduser("~")
    own = [re.escape(path) for path in {home.rstrip("/"), os.path.realpath(home)} - {"", "/"}]
    homes = re.compile(f"{_PATH_START}(?:{'|'.join([*own, _ANY_HOME])}){_PATH_END}")

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            return homes.sub("~", secrets.sub(_HIDDEN, item))
        if isinstance(item, list):
            return [clean(each) for each in item]
        if isinstance(item, dict):
            return type(item)({clean(key): each if _is_base64(key) else clean(each) for key, each in item.items()})
        return item

    return clean(value)


def shareable_command(words: list[str]) -> str:
    triples = zip(words, words[1:], words[2:], strict=False)
    return shlex.join(shareable(words, {name: text for option, name, text in triples if option in ("-p", "--sweep")}))


def _is_base64(key: str) -> bool:
    return key.startswith("image/") and key != "image/svg+xml"
