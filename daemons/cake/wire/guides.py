"""Between a master and the process that follows its model's grammars. Both are one program."""

from dataclasses import dataclass

from cake.wire.messages import Count, Message


@dataclass(frozen=True)
class Vocabulary(Message):
    """The first message."""

    tokenizer: str  # the file's path
    size: Count
    stop_ids: tuple[Count, ...]


@dataclass(frozen=True)
class Turn:
    """Asks for the last `count` of the masks before and after each guess."""

    answer: Count
    grammar: Count
    tokens: tuple[Count, ...]  # that the answer has gained since its last turn
    guesses: tuple[Count, ...]
    count: Count


@dataclass(frozen=True)
class Ask(Message):
    """Compile `lark` as the grammar of this number, or else take `turns`."""

    number: Count
    lark: str | None
    turns: tuple[Turn, ...]
    dropped: tuple[Count, ...]  # grammars and answers that are done with


@dataclass(frozen=True)
class Told(Message):
    number: Count
    results: tuple[tuple[bytes, ...] | str, ...]  # masks or an error, for the grammar or each turn
