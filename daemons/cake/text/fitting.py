"""Fits a conversation to a chat template, so that nothing in it is dropped or refused.

What the template cannot show is written into the turns that it can: tools and calls in Hermes's
style, and a system turn as the user's. Call ids are renumbered, because some templates take only
nine characters, and a client that rewrites ids would otherwise lose its cached prefix.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby, takewhile
from typing import Any

from cake.text.chat import Call, Chat, Json, Turn
from cake.text.markup import Markup, Shows

Seal = Callable[[Any], Any]

_HOW_TO_CALL = """\
You can call these functions:
<tools>
{}
</tools>

To call one, write its name and arguments as a JSON object between tags, like this:
<tool_call>
{{"name": "function_name", "arguments": {{"key": "value"}}}}
</tool_call>"""


def fit(chat: Chat, markup: Markup, seal: Seal) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`. All of the client's text goes through `seal`."""
    shows = markup.shows
    declared = (
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in chat.tools
    )
    tools = [{"type": "function", "function": seal(function)} for function in declared]
    turns = [_sealed(_reasoning_apart(turn, markup), seal) for turn in chat.turns]
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    turns = list(_paired(turns[len(system) :], markup.style in ("llama", "harmony")))
    if tools and not shows.tools:
        system.append(_HOW_TO_CALL.format("\n".join(map(_dump, tools))))
    turns = _with_system(system, [_showable(turn, markup) for turn in turns], shows)
    if not shows.repeated_roles:
        turns = _alternating(turns)
    return [_message(turn) for turn in turns], tools if tools and shows.tools else None


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _reasoning_apart(turn: Turn, markup: Markup) -> Turn:
    """Some clients send earlier reasoning back inside the answer."""
    opening, closing = markup.think
    thought, closed, content = turn.content.partition(closing)
    if turn.role != "assistant" or not (markup.reasons and closed and thought.startswith(opening)):
        return turn
    return replace(turn, reasoning=thought.removeprefix(opening).strip(), content=content.lstrip())


def _sealed(turn: Turn, seal: Seal) -> Turn:
    calls = tuple(Call(call.id, seal(call.name), seal(call.arguments)) for call in turn.calls)
    content, reasoning, name = seal([turn.content, turn.reasoning, turn.name])
    return Turn(turn.role, content, reasoning, calls, turn.call_id, name)


def _paired(turns: list[Turn], one_call_a_turn: bool) -> Iterator[Turn]:
    """Results follow their calls in the calls' order, since most templates show no id."""
    ids = (f"call{number:05}" for number in count())
    exchanges: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn.role == "tool" and exchanges and exchanges[-1][0].calls:
            exchanges[-1][1].append(turn)
        else:
            exchanges.append((replace(turn, role="user") if turn.role == "tool" else turn, []))
    for turn, results in exchanges:
        pairs = []
        for call, result in zip(turn.calls, _in_order(turn.calls, results), strict=True):
            new = next(ids)
            answers = [replace(part, call_id=new, name=call.name) for part in result]
            pairs.append((replace(call, id=new), answers))
        if one_call_a_turn and pairs:
            for index, (call, answers) in enumerate(pairs):
                yield replace(Turn("assistant") if index else turn, calls=(call,))
                yield from answers
        else:
            yield replace(turn, calls=tuple(call for call, _ in pairs))
            yield from (answer for _, answers in pairs for answer in answers)


def _in_order(calls: tuple[Call, ...], results: list[Turn]) -> list[list[Turn]]:
    """Each call's results: by id where the ids tell, and else by position."""
    places = {call.id: index for index, call in enumerate(calls)}
    by_id = len(places) == len(calls) and all(result.call_id in places for result in results)
    ordered: list[list[Turn]] = [[] for _ in calls]
    for index, result in enumerate(results):
        ordered[places[result.call_id] if by_id else min(index, len(calls) - 1)].append(result)
    return ordered


def _showable(turn: Turn, markup: Markup) -> Turn:
    shows = markup.shows
    if turn.role == "system" and not (shows.late_system and shows.repeated_roles):
        return replace(turn, role="user")
    if turn.role == "tool" and not shows.results:
        return Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
    if turn.calls and not shows.calls:
        calls = (_dump({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
        written = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        return replace(turn, content=_joined([turn.content, *written], "\n"), calls=())
    if turn.calls and markup.style == "harmony":  # which has one place for both
        return replace(turn, content="", reasoning=_joined([turn.reasoning, turn.content]))
    return turn


def _with_system(texts: list[str], turns: list[Turn], shows: Shows) -> list[Turn]:
    if not texts:
        return turns
    after_results = bool(turns) and turns[-1].role == "tool"
    if shows.system_before_results if after_results else shows.system:
        return [Turn("system", _joined(texts)), *turns]
    if turns and turns[0].role == "user":
        return [replace(turns[0], content=_joined([*texts, turns[0].content])), *turns[1:]]
    return [Turn("user", _joined(texts)), *turns]


def _alternating(turns: list[Turn]) -> list[Turn]:
    """The user speaks first, and never twice without an answer, not even after a tool."""
    runs: list[list[Turn]] = []
    for role, same in groupby(turns, lambda turn: turn.role):
        previous = runs[-1][0].role if runs else "system"
        if role == "tool":
            runs += [[turn] for turn in same]
        elif (previous, role) == ("tool", "user"):
            runs[-1] += same
        elif (previous, role) == ("system", "assistant"):
            runs += [[Turn("user", " ")], list(same)]
        else:
            runs.append(list(same))
    spoken = map(merged, runs)  # and nobody says nothing
    return [turn if turn.content or turn.calls else replace(turn, content=" ") for turn in spoken]


def merged(turns: list[Turn]) -> Turn:
    """One turn, with the first one's role."""
    return replace(
        turns[0],
        content=_joined(turn.content for turn in turns),
        reasoning=_joined(turn.reasoning for turn in turns),
        calls=tuple(call for turn in turns for call in turn.calls),
    )


def _message(turn: Turn) -> Json:
    calls = [
        {"type": "function", "id": c.id, "function": {"name": c.name, "arguments": c.arguments}}
        for c in turn.calls
    ]
    optional = {
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "tool_call_id": turn.call_id,
        "name": turn.name,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": turn.role, "content": turn.content, **given}
