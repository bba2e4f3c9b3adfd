"""Reads a JSON Lines file of prompts."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from draftwire import DraftwireError, Message

# Spec-Bench reports these eight categories as one group.
MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


@dataclass(frozen=True)
class Prompt:
    content: str | list[Message]
    group: str
    line: int
    follow_ups: tuple[list[Message], ...] = ()  # what is said after each answer
    record: object = field(default=None, compare=False)  # the whole line

    @property
    def turns(self) -> int:
        return 1 + len(self.follow_ups)


def read_prompts(path: Path, *, raw: bool, conversations: bool = False) -> list[Prompt]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise DraftwireError(f"cannot read {path}: {error.strerror}") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        try:
            # Line by line, since joined files have a byte-order mark at the start of each.
            if not (text := line.decode("utf-8-sig")).strip():
                continue
            record = json.loads(text)
            content = _content(record, raw=raw)
            turns = _turns(record) if conversations else []
            json.dumps(record, ensure_ascii=False).encode()  # refuses half of a surrogate pair
        except UnicodeDecodeError:
            raise DraftwireError(f"{place}: not UTF-8 text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            fault = f"not JSON at column {error.colno} ({error.msg})"
            raise DraftwireError(
                f'{place}: {fault}; write each line as {{"prompt": "…"}}'
            ) from None
        except (ValueError, RecursionError) as error:
            raise DraftwireError(f"{place}: {error}") from None
        category = str(record.get("category") or "").strip().lower()
        group = "mt_bench" if "turns" in record and category in MT_BENCH else category
        prompts.append(
            Prompt(turns[0] if turns else content, group, number, tuple(turns[1:]), record)
        )
    if not prompts:
        raise DraftwireError(f"{path} holds no prompts")
    return prompts


def pick(prompts: list[Prompt], per_group: int | None, only: Sequence[str] = ()) -> list[Prompt]:
    """That many prompts from each group that is wanted, evenly spaced through it."""
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.group].append(prompt)
    wanted = dict.fromkeys(each.strip().lower() for each in only) or groups
    if unknown := [each for each in wanted if each not in groups]:
        raise DraftwireError(f"no prompt is in --group {unknown[0]!r}; there are {[*groups]}")
    return [
        group[index * len(group) // count]
        for group in map(groups.__getitem__, wanted)
        for count in [min(per_group or len(group), len(group))]
        for index in range(count)
    ]


def _content(record: object, *, raw: bool) -> str | list[Message]:
    match record:
        case {"messages": [_, *_] as turns}:
            return [_message(turn) for turn in turns]
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text:
            return text if raw else [Message("user", text)]
    raise ValueError('expected an object with text in "prompt", "messages" or "turns"')


def _turns(record: object) -> list[list[Message]]:
    """What is said before each answer. The answers in the file give way to a system's own."""
    match record:
        case {"messages": [_, *_] as messages}:
            runs = groupby(map(_message, messages), lambda each: each.role == "assistant")
            return [[*run] for is_answer, run in runs if not is_answer]
        case {"turns": list(texts)}:
            if not all(isinstance(each, str) and each for each in texts):
                raise ValueError('each of the "turns" must be text')
            return [[Message("user", each)] for each in texts]
    return []


def _message(turn: object) -> Message:
    match turn:
        case {"role": str(role), "content": str(content)}:
            return Message(role, content)
    raise ValueError('every message needs a "role" and a "content", both strings')
