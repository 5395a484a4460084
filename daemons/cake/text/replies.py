"""From sampled ids to text: whole characters, no special tokens, and nothing past a stop string."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_MOST_SILENT = 128  # tokens in a row that give no text; the stream decodes them all at every step


class StopStrings:
    """Holds back only text that could still become a stop string.

    The stop string that ends first wins, so the result does not depend on how the text was cut.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.found = ""  # the stop string that ended the text

    def feed(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self.held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, at = min(found)
            self.held, self.found = "", text[at:end]
            return text[:at]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]


class Decoder:
    def __init__(self, tokenizer: Tokenizer, continues: Sequence[int] = ()) -> None:
        """`continues` is the prompt if the reply runs on from it, which may take a space."""
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self._silent: list[int] = []
        tails = (list(continues[first:]) for first in range(-8, 0) if continues)
        for token in next((t for t in tails if not tokenizer.decode(t).startswith("\ufffd")), []):
            self.feed(token)

    def feed(self, token: int) -> str:
        try:
            text = self._step(token)
        except Exception:  # its only type, for stray bytes that spoil text it has already given out
            self._restart()
            text = "\ufffd" + self._step(token)
        self._silent = [] if text else [*self._silent, token]
        if len(self._silent) == _MOST_SILENT:
            text, self._silent = self._tokenizer.decode(self._silent), []
            self._restart()
        return text

    def _step(self, token: int) -> str:
        return self._stream.step(self._tokenizer, token) or ""

    def _restart(self) -> None:
        """After a word, since a token at the start loses its leading space."""
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in self._tokenizer.encode("a", add_special_tokens=False).ids:
            self._step(token)


class Spelling:
    """The bytes of single tokens, which need not be whole characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        # Byte-level vocabularies show each byte that is not printable as a letter from U+0100 on.
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        self._unhide = {0x100 + index: byte for index, byte in enumerate(hidden)}

    def __call__(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return piece.translate(self._unhide).encode("latin-1", "replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
