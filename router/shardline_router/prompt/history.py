"""Respell a conversation's messages so that its template loses none of them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardline_router.generation import Message
from shardline_router.prompt.formats import PLAIN, CallFormat
from shardline_router.prompt.habits import Habits
from shardline_router.prompt.literals import as_json
from shardline_router.prompt.patterns import written

INSTRUCTING = ("system", "developer")


def respelled(messages: Sequence[Message], habits: Habits) -> list[Message]:
    messages = _with_instructions_kept(messages, habits)
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return [_with_thought(message, habits) for message in messages]
    if habits.calls is PLAIN:
        messages = _results_as_prose([_with_calls_written(m, PLAIN) for m in messages])
    elif not habits.writes_calls:
        messages = [_with_calls_written(message, habits.calls) for message in messages]
    else:
        turns = messages if habits.takes_parallel_calls else _one_call_a_turn(messages)
        messages = [*_with_ids(turns, habits)]
    return [_with_thought(message, habits) for message in messages]


def _with_instructions_kept(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """Those that have no place as they are join the first, or else the user's words."""
    is_instruction = [message["role"] in INSTRUCTING for message in messages]
    if not any(is_instruction):
        return [*messages]
    messages = [
        {**m, "role": habits.instructing_role} if m["role"] == "developer" else m for m in messages
    ]
    count, most = [*is_instruction, False].index(False), habits.most_leading_instructions
    leading, rest = messages[:count], messages[count:]
    if most == 0:
        leading, rest = [], messages
    elif most and leading:
        leading = [_joined(leading, "\n\n")]
    if not any(m["role"] in INSTRUCTING for m in rest) or (
        most != 0 and habits.takes_later_instructions
    ):
        return leading + rest
    for is_users, group in groupby(rest, lambda m: m["role"] in (*INSTRUCTING, "user")):
        own = [*group]
        if is_users and any(message["role"] in INSTRUCTING for message in own):
            own = [{**_joined(own, "\n\n"), "role": "user"}]
        leading += own
    return leading


def _joined(messages: Sequence[Message], gap: str) -> Message:
    return {**messages[0], "content": gap.join(message["content"] for message in messages)}


def _with_thought(message: Message, habits: Habits) -> Message:
    if message["role"] != "assistant":
        return message
    own = habits.filling | dict(message)
    if not (thought := message.get("reasoning_content")):
        return own
    if "tool_calls" in own and own["content"] and not habits.takes_thought_beside_content:
        thought, own["content"] = f"{thought}\n\n{own['content']}", ""
    return own | {habits.reasoning_key: thought}


def _with_ids(messages: Iterator[Message] | Sequence[Message], habits: Habits) -> Iterator[Message]:
    form = habits.calls
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        own, calls = dict(message), []
        for call in own.get("tool_calls", ()):
            ids[call["id"]] = form.written_id(call["id"], call["function"]["name"], count)
            function = call["function"]  # whose arguments are text if they were cut short
            if isinstance(function["arguments"], str) and not habits.takes_broken_arguments:
                function = {**function, "arguments": {}}
            calls.append({**call, "id": ids[call["id"]], "function": function})
            count += 1
        if own["role"] == "tool":
            given = own.get("tool_call_id", "")
            own["tool_call_id"] = ids.get(given) or form.written_id(given)
        yield own | {"tool_calls": calls} if calls else own


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Parallel calls become a turn each, followed by its result."""
    unanswered: dict[object, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from unanswered.values()
            unanswered = {}
        elif turn := unanswered.pop(message.get("tool_call_id"), None):
            yield turn
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        for index, call in enumerate(calls):
            key = index if call["id"] in unanswered else call["id"]  # some clients repeat ids
            first = {"role": message["role"], "content": ""} if unanswered else message
            unanswered[key] = {**first, "tool_calls": [call]}
    yield from unanswered.values()


def _with_calls_written(message: Message, form: CallFormat) -> Message:
    """Into the content, for a format whose arguments are JSON or Python's."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message

    def spelled(arguments: object) -> str:
        if form.parameter and isinstance(arguments, dict):
            return ", ".join(f"{key}={as_json(value)}" for key, value in arguments.items())
        return as_json(arguments)

    each = (
        written(form.head, c["name"]) + spelled(c["arguments"]) + written(form.tail) for c in calls
    )
    text = written(form.opener) + written(form.separator).join(each) + written(form.closer)
    own = {key: value for key, value in message.items() if key != "tool_calls"}
    return own | {"content": "\n".join(filter(None, [message["content"], text]))}


def _results_as_prose(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows nothing of tools, and may insist that two roles take turns."""
    turns: list[list[Message]] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            named = " ".join(message[key] for key in ("name", "tool_call_id") if key in message)
            message = {"role": "user", "content": f"Result of {named}: {message['content']}"}
        if follows_result and message["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [_joined(turn, "\n") for turn in turns]
