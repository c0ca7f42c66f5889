"""Draws blocks as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable

from layerscope._render.blocks import Block, Facts, Message, Table, printable

# An underscore inside a word marks nothing, and layer names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def draw(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks)))


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text).strip().translate(_ENTITIES))


def _block(block: Block) -> str:
    if isinstance(block, Message):
        return _message(block)
    body = _facts(block) if isinstance(block, Facts) else _table(block)
    return f"### {_escape(block.title)}\n\n{body}" if body and block.title else body


def _message(message: Message) -> str:
    text = _escape(message.text)
    if message.level == "heading":
        return f"## {text}"
    if message.level in ("answer", "failure"):
        return f"**{text}**"
    return text if message.level == "plain" else f"> **{message.level.capitalize()}:** {text}"


def _facts(facts: Facts) -> str:
    return "\n".join(f"- **{_escape(label)}:** {_escape(text)}" for label, text in facts.pairs)


def _table(table: Table) -> str:
    if not table.columns:
        return ""
    rows = [
        [_escape(column.title) for column in table.columns],
        ["--:" if column.number else ":--" for column in table.columns],
        *zip(*(map(_escape, column.texts) for column in table.columns), strict=True),
    ]
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{text}\n\n{_escape(table.caption)}" if table.caption else text
