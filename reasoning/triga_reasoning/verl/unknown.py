"""Values that only a running shell would know. Each stays in its text as a mark, until some setting needs it."""

import re
from urllib.parse import quote, unquote

_UNKNOWN, _UNSET, _END = "\ue000", "\ue001", "\ue002"
_MARK = re.compile(f"[{_UNKNOWN}{_UNSET}]([^{_END}]*){_END}")


def unknown(source: str) -> str:
    """Return a mark for the value of this piece of the script. It holds no blank, so it is never split."""
    return f"{_UNKNOWN}{quote(shown(source))}{_END}"


def unset(name: str) -> str:
    """Return a mark for a variable that has no value. To bash it is empty, but no setting should lose a part so."""
    return f"{_UNSET}{quote(f'${name}')}{_END}"


def without_unset(text: str) -> str:
    return re.sub(f"{_UNSET}[^{_END}]*{_END}", "", text)


def is_known(text: str) -> bool:
    return _END not in text


def shown(text: str) -> str:
    """Return a text with each mark as the script wrote it."""
    return _MARK.sub(lambda mark: unquote(mark[1]), text)


def blanked(text: str) -> str:
    return _MARK.sub("", text)
