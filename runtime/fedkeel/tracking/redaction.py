"""Takes passwords and tokens out of settings, because more people read an experiment than a manifest.

A secret is known only by its name, or by its place in a URL.
"""

import re
from itertools import pairwise
from typing import Any

_HIDDEN = "***"

_ENDING = (
    r"(?:password|passwd|pwd|passphrase|secret|token|credentials?|authorization"
    r"|(?:api|access|account|private|secret)[-_]?key)"
)
"""The name of a secret ends like this, so `hf_token` is one, and `tokenizer` and `max_tokens` are not."""
_NAME = re.compile(rf"{_ENDING}$", re.IGNORECASE)
_OPTION = re.compile(rf"--?[-\w]*{_ENDING}", re.IGNORECASE)
_NAMED_IN_TEXT = re.compile(
    rf"""(?P<name>{_ENDING}=|(?<!\S){_OPTION.pattern} +)(?:"[^"]*"|'[^']*'|\S+)""", re.IGNORECASE
)
_USER = r"[^\s/:]*:(?!\d+/)[^\s?/]*/[^\s?]*@|[^\s/]*@"
"""A password may have a slash in it, as keys of AWS do. A port before a path is not taken for one."""
_URL = re.compile(rf"(?P<scheme>\w://)(?:{_USER})?(?P<place>[^\s?#]*)\S*")


def redacted(value: Any) -> Any:
    """Return a JSON value with its named secrets hidden, and its URLs without user, password and query."""
    if isinstance(value, dict):
        return {redacted(key): _hidden_if(_NAME.search(key), inner) for key, inner in value.items()}
    if isinstance(value, list):
        # In a command, an option's value is the next item.
        pairs = pairwise(["", *value])
        return [_hidden_if(isinstance(last, str) and _OPTION.fullmatch(last), inner) for last, inner in pairs]
    if isinstance(value, str):
        return _NAMED_IN_TEXT.sub(rf"\g<name>{_HIDDEN}", _URL.sub(r"\g<scheme>\g<place>", value))
    return value


def _hidden_if(is_secret: object, value: Any) -> Any:
    return _HIDDEN if is_secret else redacted(value)
