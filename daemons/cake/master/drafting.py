"""Guesses from a draft model, which is a request to that model's own engine.

It samples with the settings and the noise of the request that it guesses for, so the two agree as
often as their distributions allow. It runs only when asked, a few tokens ahead, and a request
carries on without it whenever it is slow, full or gone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import trio
from tokenizers import Tokenizer

from cake.api.errors import ApiError
from cake.api.serving import Request
from cake.checkpoint.catalog import Checkpoint
from cake.checkpoint.spec import CheckpointError
from cake.master.engine import Engine
from cake.master.generation import Generation
from cake.scheduling.drafts import ROW_COST, Lookup, Pace
from cake.scheduling.sequence import Sequence

_FURTHEST = 32  # tokens ahead
_BEHIND = 256  # tokens, from which it is not waited for
_PATIENCE = 3  # times what its guesses and their step should take
_AGREEMENT = 0.99
_LIKELY_COST = 0.1  # of a guess, until it has been timed


class Pair(NamedTuple):
    target: Engine
    helper: Engine
    vocabulary: int  # the ids that both have, since models pad their tables differently


def check_pair(name: str, target: tuple[Checkpoint, Path], helper: tuple[Checkpoint, Path]) -> int:
    """Returns the vocabulary that they share. A few ids may differ, which only spoils a guess."""
    if target[0].spec.recurrence or helper[0].spec.recurrence:
        raise CheckpointError(
            f"--draft {name} cannot be used: a model with recurrent layers cannot take a guess back"
        )
    ours, theirs = (
        Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        for _, folder in (target, helper)
    )
    if (same := len(ours.items() & theirs.items())) < _AGREEMENT * max(len(ours), len(theirs)):
        raise CheckpointError(
            f"--draft {name} has another vocabulary: {same} of its {len(theirs)} tokens have the "
            f"same id among this model's {len(ours)}; choose a smaller model of the same family"
        )
    return min(target[0].spec.vocabulary, helper[0].spec.vocabulary)


@contextmanager
def following(pair: Pair, request: Request) -> Iterator["Follower"]:
    with ExitStack() as stack:
        yield Follower(pair, request, stack)


class Follower:
    """Text that clearly repeats is still looked up, since that is free."""

    def __init__(self, pair: Pair, request: Request, stack: ExitStack) -> None:
        self._target, self._helper, self._vocabulary = pair
        self._request, self._stack, self._checked = request, stack, 0
        self._lookup, self._pace = Lookup(self._target.row_cost), Pace()
        self._generation: Generation | None = None
        self._asked = self._wanted = 0  # at which length, and for how many guesses
        self._deadline, self._by_model = 0.0, False

    def prepare(self, tokens: list[int], most: int) -> bool:
        if self._asked != len(tokens):
            self._asked, self._wanted = len(tokens), 0
            if not self._lookup.propose(tokens, [], most, sure=True):
                row = max(self._target.row_cost.share, ROW_COST)  # which is timed on short drafts
                self._wanted = self._pace.length(len(tokens), most, self._cost() + row)
            expected = (self._target.step_seconds or 0.1) * (1 + self._wanted * self._cost())
            self._deadline = trio.current_time() + _PATIENCE * expected
        if not (own := self._wanted and self._run_to(tokens, len(tokens) + self._wanted)):
            return True
        if len(own.tokens) >= own.horizon or own.gap > _BEHIND:
            return True
        if late := trio.current_time() > self._deadline:
            self._pace.give_up(len(tokens))
            self._wanted = 0
        return late

    def propose(self, tokens: list[int], draft: list[int], most: int, sure: bool) -> list[int]:
        if not draft:
            self._by_model = not sure and self._asked == len(tokens) and bool(self._wanted)
            if self._by_model and (own := self._run_to(tokens, len(tokens) + self._wanted)):
                return self._guesses(own, tokens)[: min(most, self._wanted)]
            self._by_model = False
        if not self._by_model:
            return self._lookup.propose(tokens, draft, most, sure)
        return self._further(tokens, draft, min(most, self._wanted + 1))

    def learn(self, right: bool) -> None:
        (self._pace if self._by_model else self._lookup).learn(right)

    def _further(self, tokens: list[int], draft: list[int], count: int) -> list[int]:
        """For an idle stage, if the guesses in flight will probably all be right."""
        if self._pace.chance ** (len(draft) + 1) < 0.5 or len(draft) + count > _FURTHEST:
            return []
        own = self._run_to(tokens, len(tokens) + len(draft) + count)
        guesses = self._guesses(own, tokens) if own else []
        target = self._target
        idle = trio.current_time() > target.last_sent + (target.step_seconds or 0) / target.stages
        ready = (idle or len(guesses) >= len(draft) + count) and guesses[: len(draft)] == draft
        return guesses[len(draft) :][:count] if ready else []

    def _guesses(self, own: Sequence, tokens: list[int]) -> list[int]:
        return list(takewhile(self._vocabulary.__gt__, own.tokens[len(tokens) :]))

    def _cost(self) -> float:
        ours, theirs = self._helper.step_seconds, self._target.step_seconds
        return ours / theirs if ours and theirs else _LIKELY_COST

    def _run_to(self, tokens: list[int], horizon: int) -> Sequence | None:
        if horizon >= self._helper.context:
            return None
        if max(tokens[self._checked :], default=0) >= self._vocabulary:
            return None
        self._checked = len(tokens)
        if not self._generation:
            self._open()
        if not self._generation or self._generation.sequence.finish:
            return None
        own = self._generation.sequence
        if (own.settled, own.horizon) != (len(tokens), horizon):
            own.follow(tokens, horizon)
            self._helper.changes.announce()
        return own

    def _open(self) -> None:
        """Its tokens wake the target's engine, where a client's would wake the client."""
        request = replace(
            self._request,
            max_tokens=self._helper.context,
            stop_ids=frozenset(),
            logprobs=None,
            prompt_logprobs=False,
            logit_bias={},
            grammar=None,
        )
        with suppress(ApiError):
            self._generation = self._stack.enter_context(self._helper.generate(request))
            self._generation.changes = self._target.changes
