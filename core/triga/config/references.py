"""Settings that come from the environment, as `${oc.env:KEY}` does. They may be secrets.

A run works with their values. Whatever it stores or shows has the reference, as it was written.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"""(?<!\\)\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
_CREDENTIALS = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
"""How the names of variables end that a user's own code may read and then quote, such as OPENAI_API_KEY."""
_SHORTEST_SECRET = 8
"""A shorter value, such as a seed, would match unrelated text in a message."""

_secrets: dict[str, str] = {}
"""The name of each variable that this process's settings have read, by its value."""


class EnvReference(NamedTuple):
    """A setting that names an environment variable: its text as it was written, and what that gave."""

    written: Any
    """The setting as the user wrote it."""
    value: Any


References = dict[tuple[str, ...], EnvReference]
"""By the setting's key, split into its parts."""


def variables(written: Any) -> list[str]:
    """Return the names of the environment variables that a setting reads directly."""
    return _VARIABLE.findall(str(written))


def note_secrets(written: Mapping[str, Any]) -> None:
    """Have `redact` hide the variables that these settings read. One that names a file is no secret."""
    for name in variables(written):
        _note(name, os.environ.get(name, ""))


def note_in_worker(references: References) -> None:
    """Do the same in a process that was sent its settings. Its machine may lack the variables themselves."""
    for written, value in references.values():
        note_secrets({"setting": written})
        if len(names := variables(written)) == 1 and not os.environ.get(names[0]):
            _note(names[0], str(value))


def _note(name: str, value: str) -> None:
    if len(value) >= _SHORTEST_SECRET and not os.path.exists(value):  # noqa: PTH110  It takes any text.
        _secrets[value] = name


def redact(message: str) -> str:
    """Put references in place of their values, in a message that may quote a setting or a user's exception."""
    for name in os.environ:
        if name.endswith(_CREDENTIALS):
            _note(name, os.environ[name])
    for value in sorted(_secrets, key=len, reverse=True):
        message = message.replace(value, f"${{oc.env:{_secrets[value]}}}")
    return message


def find(written: Mapping[str, Any], resolved: Mapping[str, Any]) -> References:
    """Return the settings that read the environment, directly or through another setting."""
    values = [value for name in variables(written) if (value := os.environ.get(name))]
    return {
        key: setting
        for key, setting in _interpolated(written, resolved, ())
        if variables(setting.written) or any(value in str(setting.value) for value in values)
    }


def _interpolated(written: Any, resolved: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], EnvReference]]:
    if isinstance(written, Mapping):
        for name, inner in written.items():
            yield from _interpolated(inner, resolved[name], (*key, name))
    elif "${" in str(written):
        yield key, EnvReference(written, resolved)


def unresolved(settings: Any, references: References, key: tuple[str, ...] = ()) -> Any:
    """Return nested settings with references in place of their values. `key` is where the settings lie."""
    if key in references and references[key].value == settings:
        return references[key].written
    if isinstance(settings, Mapping):
        return {name: unresolved(inner, references, (*key, name)) for name, inner in settings.items()}
    return settings
