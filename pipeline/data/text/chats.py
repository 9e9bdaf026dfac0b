"""Conversations, in the layouts that chat data is saved in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.errors import InputError, describe
from pipeline.data.tables.table import Table, as_text, cell_of
from pipeline.data.text.tokenizing import Tokenizing

_LAYOUTS = (
    *((name,) for name in ("messages", "conversations", "conversation")),
    *(("prompt", name) for name in ("completion", "response")),
    ("instruction", "input", "output"),
    *(("instruction", name) for name in ("output", "response")),
)
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


def chat_columns(table: Table, named: Sequence[str | int] | None) -> list[str]:
    """The columns that hold turns, or a question and its answer. Empty for plain documents."""
    if named:
        columns = list(map(table.column, named))
        is_chat = len(columns) > 1 or any(isinstance(it, list) for it in table.filled(columns[0]))
        return columns if is_chat else []
    layouts = (it for it in _LAYOUTS if all(map(table.find, it)))
    return list(map(table.column, next(layouts, ())))


def rendered_chat(
    tokenizing: Tokenizing, cells: Mapping[str, Any], columns: Sequence[str], where: str
) -> str:
    """A row as text in the chat template. Of several text columns, the last is the assistant's."""
    if not tokenizing.has_chat_template:
        raise InputError(
            f"{where} is a conversation, and {tokenizing.origin} has no chat template. Set "
            "data.preprocess to a tokenizer that has one, or data.text to a column of plain text."
        )
    turns: list[dict[str, Any]] = []
    for column in columns:
        cell, role = cell_of(cells, column, where), "user"
        if isinstance(cell, list):
            turns += [_turn(it, where) for it in cell]
        elif len(columns) == 1 and as_text(cell):
            raise InputError(f"{where}: '{column}' must be a list of turns, not text")
        elif text := as_text(cell):
            role = "assistant" if column == columns[-1] else role
            if turns and turns[-1]["role"] == role:
                text = f"{turns.pop()['content']}\n\n{text}"
            turns.append({"role": role, "content": text})
    try:
        return tokenizing.chat(turns) if turns else ""
    except Exception as error:  # a template may raise anything
        raise InputError(f"{where}: the chat template refuses it: {describe(error)}") from error


def _turn(turn: Any, where: str) -> dict[str, Any]:
    given = {k: it for k, it in turn.items() if it is not None} if isinstance(turn, Mapping) else {}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if not isinstance(role, str) or (content is None and "tool_calls" not in given):
        raise InputError(f"{where}: each turn needs `role` and `content`, or `from` and `value`")
    if isinstance(content, list):  # a list of parts, of which only the text is used
        content = "".join(it.get("text") or "" if isinstance(it, dict) else it for it in content)
    role = role.strip().lower()
    return given | {"role": _ROLES.get(role, role), "content": str(content or "")}
