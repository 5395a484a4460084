"""From sampled ids to text: whole characters, no special tokens, and nothing past a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class StopStrings:
    """Holds back only text that could still become a stop string.

    The stop string that ends first wins, so the result does not depend on how the text was cut.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.stopped = False

    def feed(self, piece: str) -> str:
        text = self.held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)[1]]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]


class Reply:
    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], continues: Sequence[int]
    ) -> None:
        """`continues` is the prompt if the reply runs on from it, which may take a space."""
        self._tokenizer, self.stops = tokenizer, StopStrings(stops)
        self._stream = DecodeStream(skip_special_tokens=True)
        tails = (list(continues[first:]) for first in range(-8, 0))
        for token in next((t for t in tails if not tokenizer.decode(t).startswith("\ufffd")), []):
            self._decode(token)

    def feed(self, token: int) -> str:
        return self.stops.feed(self._decode(token))

    def _decode(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # its only type, for stray bytes that spoil text it has already given out
            self._stream = DecodeStream(skip_special_tokens=True)
            alone: str = self._stream.step(self._tokenizer, token) or ""
            # A token at the start loses its leading space, which it keeps after another.
            return "\ufffd" + (
                alone and str(self._tokenizer.decode([token] * 2)).removeprefix(alone)
            )
