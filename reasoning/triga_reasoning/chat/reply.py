"""One of a request's `n` replies, as it grows by a token at a time."""

from typing import Any

from triga_reasoning.chat.request import ChatRequest
from triga_reasoning.model.tokens import Vocabulary


class ChatReply:
    """One of a chat request's replies, as it grows by a token at a time."""

    def __init__(self, vocabulary: Vocabulary, request: ChatRequest, most_tokens: int) -> None:
        self._vocabulary, self._request, self._most_tokens = vocabulary, request, most_tokens
        self.ids: list[int] = []
        self.text = ""
        """What has been given out so far. No later token can change it."""
        self.finish_reason: str | None = None
        self.logprobs: list[dict[str, Any]] = []

    def with_special_tokens(self) -> str:
        """Return its text as it was written, without its stop token or stop string."""
        text = self._vocabulary.tokenizer.decode(
            [token for token in self.ids if token not in self._vocabulary.stop_ids]
        )
        return self._request.before_stop(text)

    def add(self, token: int) -> str:
        """Take the next token, and return the text that can now be given out.

        With the stop "END", the tokens "a E", "N" and "d" give "a ", "" and "ENd".
        """
        self.ids.append(token)
        ended = token in self._vocabulary.stop_ids
        text = self._vocabulary.tokenizer.decode(self.ids[:-1] if ended else self.ids, skip_special_tokens=True)
        stops, before_stop = self._request.stop, self._request.before_stop(text)
        if ended or before_stop != text:
            self.finish_reason, text = "stop", before_stop
        elif len(self.ids) == self._most_tokens:
            self.finish_reason = "length"
        else:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # The rest of that character may be in the next token.
            begun = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
            text = text[: len(text) - max(begun, default=0)]
        new = text[len(self.text) :]
        self.text += new
        return new
