"""Choosing tokens on the card, by the rule and with the noise of `model.sampling`."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from cake.kernels.cuda.card import Card
from cake.kernels.draws import GREEDY, NOISE_RANGE, Draw

_AT_ONCE = 32  # draws, which bounds the memory that sorting takes
_TOKENS = 2048  # for a program


@triton.jit
def _noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Gumbel noise from SplitMix64, in float32, since most cards are slow at float64."""
    mixed = key.to(tl.uint64, bitcast=True) + token.to(tl.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    bits = ((mixed ^ (mixed >> 31)) >> 32).to(tl.uint32)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # The winners' uniforms are so near to one that only their distance from it has any digits.
    series = rest * (1 + rest * (0.5 + rest * (1 / 3 + rest * 0.25)))
    return -tl.log(tl.where(rest < 1 / 64, series, -tl.log(uniform)))


@triton.jit(do_not_specialize=["width"])
def _add_noise(
    scores: tl.tensor, keys: tl.tensor, floors: tl.tensor, width: tl.tensor, SIZE: tl.constexpr
) -> None:
    row, token = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    scores += row * width + token
    score = tl.load(scores, token < width)
    noisy = score + _noise(tl.load(keys + row), token)
    tl.store(scores, tl.where(score >= tl.load(floors + row), noisy, -float("inf")), token < width)


def choose(card: Card, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
    if not draws:
        return []
    batches = (draws[first : first + _AT_ONCE] for first in range(0, len(draws), _AT_ONCE))
    tokens = card.download(torch.cat([_choose(card, logits, batch) for batch in batches]))
    return [None if token < 0 else token for token in tokens.tolist()]


def _choose(card: Card, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    logits = logits.index_select(0, card.upload(np.array([draw.row for draw in draws])))
    _adjust(card, logits, draws)
    _restrict(card, logits, draws)
    best, tokens = logits.max(dim=1)  # which finds a NaN if there is one
    if any(draw.temperature >= GREEDY for draw in draws):
        settings = [(d.temperature, d.top_p, d.min_p) for d in draws]
        temperature, top_p, min_p = card.upload(np.array(settings, np.float64)).unbind(1)
        scores = (logits - best[:, None]) / temperature.clamp(min=GREEDY).float()[:, None]
        floors = torch.maximum(_floors(card, scores, draws, top_p), min_p.log().float())
        keys = card.upload(np.array([draw.key for draw in draws], np.uint64).view(np.int64))
        width = scores.shape[1]
        _add_noise[len(draws), triton.cdiv(width, _TOKENS)](scores, keys, floors, width, _TOKENS)
        tokens = torch.where(temperature < GREEDY, tokens, scores.argmax(dim=1))
    return torch.where(best.isfinite(), tokens, -1)


def _adjust(card: Card, logits: Tensor, draws: Sequence[Draw]) -> None:
    if not any(len(draw.ids) for draw in draws):
        return
    flat, width = logits.view(-1), logits.shape[1]
    places = card.upload(np.concatenate([row * width + d.ids for row, d in enumerate(draws)]))
    numbers = np.hstack([(draw.scales, draw.shifts) for draw in draws])
    scales, shifts = card.upload(numbers.astype(np.float32))
    old = flat.index_select(0, places)
    new = torch.where(old > 0, old / scales, old * scales) + shifts
    flat.index_copy_(0, places, torch.where(old.isfinite(), new.nan_to_num(), old))


def _restrict(card: Card, logits: Tensor, draws: Sequence[Draw]) -> None:
    if not any(draw.mask for draw in draws):
        return
    width = logits.shape[1]
    size = -(-width // 8)
    masks = b"".join(d.mask[:size].ljust(size, b"\0" if d.mask else b"\xff") for d in draws)
    packed = card.upload(np.frombuffer(masks, np.uint8)).view(len(draws), size, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=card.device)) & 1
    logits.masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)


def _floors(card: Card, scores: Tensor, draws: Sequence[Draw], top_p: Tensor) -> Tensor:
    """The lowest score that passes top-k and then top-p. The best score is zero."""
    width = scores.shape[1]
    counts = [
        draw.top_k if 0 < draw.top_k < width else width if draw.top_p < 1 else 0 for draw in draws
    ]
    counts = [count * (d.temperature >= GREEDY) for count, d in zip(counts, draws, strict=True)]
    if not any(counts):
        return scores.new_full((len(draws),), -NOISE_RANGE)
    most = max(counts)
    ranked = (scores.topk(most) if most < width else scores.sort(descending=True)).values
    count = card.upload(np.array(counts))[:, None]
    kept = (torch.arange(most, device=card.device) < count) & (ranked > -NOISE_RANGE)
    mass = torch.where(kept, ranked.exp(), 0).cumsum(1, dtype=torch.float64)
    last = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    last = torch.where(top_p[:, None] < 1, last, count - 1).clamp(0, most - 1)
    return torch.where(count > 0, ranked.gather(1, last), -torch.inf)[:, 0].clamp(min=-NOISE_RANGE)
