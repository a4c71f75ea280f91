"""A table that is a string: it fits a terminal, and a notebook shows it as HTML."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

_Row = TypeVar("_Row")
_WIDTH, _GAP, _INDENT = 100, "  ", "    "


class Column(NamedTuple):
    title: str
    is_number: bool = False
    # In a table that is too wide, it moves to a second line of its row.
    is_detail: bool = False
    # If it is cut, it keeps both ends, which tell one layer from another.
    is_scope: bool = False


def _fitted(text: str, column: Column, width: int) -> str:
    kept = width - len("..")
    if len(text) > width and column.is_scope:
        return f"{text[: kept // 3]}..{text[kept // 3 - kept :]}"
    if len(text) > width:
        return f"{text[:kept]}.."
    return text.rjust(width) if column.is_number else text.ljust(width)


def _lines(columns: Sequence[Column], cells: Sequence[Sequence[str]]) -> list[str]:
    rows = [[column.title for column in columns], *cells]
    widths = {i: max(len(row[i]) for row in rows) for i in range(len(columns))}

    def is_too_wide() -> bool:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) > _WIDTH

    details = [i for i, column in enumerate(columns) if column.is_detail and is_too_wide()]
    widths = {i: width for i, width in widths.items() if i not in details}
    while is_too_wide():
        widths[max(widths, key=widths.__getitem__)] -= 1
    lines = []
    for row in rows:
        padded = (_fitted(row[i], columns[i], width) for i, width in widths.items())
        lines.append(_GAP.join(padded).rstrip())
        rest, room = [row[i] for i in details if row[i]], _WIDTH - len(_INDENT)
        for text in [_GAP.join(rest)] if len(_GAP.join(rest)) <= room else rest:
            lines += [_INDENT + line for line in textwrap.wrap(text, room)]
    return lines


def _html(columns: Sequence[Column], cells: Sequence[Sequence[str]]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("right" if column.is_number else "left" for column in columns)
        parts = (
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    head, body = line("th", [c.title for c in columns]), "".join(line("td", row) for row in cells)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


class Table(str, Generic[_Row]):
    """The table as text. `rows` has its values in full, and `summary` its last line, if any."""

    rows: Sequence[_Row]
    summary: str
    _markup: str

    @classmethod
    def of(
        cls,
        rows: Sequence[_Row],
        columns: Sequence[Column],
        cells: Sequence[Sequence[str]],
        summary: str,
    ) -> Self:
        lines = _lines(columns, cells) if cells else []
        table: Self = cls("\n".join([*lines, summary] if summary else lines))
        table.rows, table.summary = rows, summary
        table._markup = (_html(columns, cells) if cells else "") + f"<p>{html.escape(summary)}</p>"
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._markup

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))
