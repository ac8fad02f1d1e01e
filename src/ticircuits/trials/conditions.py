"""Conditions on rows, such as "phase == 'test' and rt < 3000", written as for pandas' `query`.

What a column is compared with says how it is read: as text, numbers, truth values or dates.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from ticircuits.errors import InputError, unknown
from ticircuits.spreadsheets import as_number, as_numbers, each_value, is_nothing, plain_text, texts
from ticircuits.trials import cells as read

_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_TEXT_TESTS: dict[str, Callable[[str, str], object]] = {
    "contains": lambda text, part: re.search(part, text, re.IGNORECASE),
    "startswith": lambda text, part: text.lower().startswith(part.lower()),
    "endswith": lambda text, part: text.lower().endswith(part.lower()),
}
_WORDS = {"&": " and ", "|": " or ", "~": " not ", "true": "True", "false": "False"}
_TOKENS = re.compile(r"""(?i)"[^"]*"|'[^']*'|`[^`]*`|[&|~]|\b(?:true|false|and|or|not|in)\b""")


def selected(cells: read.Cells, condition: str, used: pd.Series, argument: str) -> pd.Series:
    """Those of the `used` rows for which the condition holds."""
    try:
        tree = ast.parse(_as_python(condition), mode="eval").body
        return _Condition(cells).holds(tree, used) & used
    except InputError as error:
        raise InputError(f"Cannot use {argument}={condition!r}. {error}") from None
    except (SyntaxError, re.error) as error:
        raise InputError(f"Cannot use {argument}={condition!r}: {error.msg}.") from None


def _as_python(condition: str) -> str:
    """As in pandas, & and | mean `and` and `or`, and backticks hold a column's name."""

    def token(match: re.Match) -> str:
        text = match[0]
        if text[0] == "`":
            return f"column[{text[1:-1]!r}]"
        return text if text[0] in "'\"" else _WORDS.get(text.lower(), text.lower())

    straight = plain_text(condition).translate(str.maketrans("‘’“”", "''\"\""))
    return _TOKENS.sub(token, straight).strip()


def _is_column(value: Any) -> bool:
    return isinstance(value, pd.Series) and value.dtype == "category"


def _not_understood(node: ast.AST) -> InputError:
    return InputError(
        f"{ast.unparse(node)} is not understood. A condition is like \"phase == 'test' and "
        'rt.notna()".'
    )


class _Condition:
    """`used` marks the rows whose outcome is still open. Only their cells need to be readable."""

    def __init__(self, cells: read.Cells) -> None:
        self.cells = cells

    def holds(self, node: ast.expr, used: pd.Series) -> pd.Series:
        match node:
            case ast.BoolOp(ast.And(), parts):
                for part in parts:
                    used = used & self.holds(part, used)
                return used
            case ast.BoolOp(ast.Or(), parts):
                undecided = used
                for part in parts:
                    undecided = undecided & ~self.holds(part, undecided)
                return ~undecided
            case ast.UnaryOp(ast.Not(), inner):
                return ~self.holds(inner, used)
            case ast.Compare(left, [relation], [right]):
                first, second = self.value(left, used), self.value(right, used)
                return self._compare(node, relation, first, second, used)
            case ast.Compare(left, relations, rights):
                links = zip([left, *rights], relations, rights, strict=False)
                chain: list[ast.expr] = [ast.Compare(a, [op], [b]) for a, op, b in links]
                return self.holds(ast.BoolOp(ast.And(), chain), used)
            case ast.Call(ast.Attribute(owner, method), arguments, []):
                return self._method(node, owner, method, arguments, used)
            case ast.Constant(bool(always)):
                return pd.Series(always, used.index)
        if not _is_column(column := self.value(node, used)):
            raise _not_understood(node)
        return read.truths(column, used) == 1

    def value(self, node: ast.expr, used: pd.Series) -> Any:
        """A column of text, a series of numbers, a constant or a list of constants."""
        match node:
            case ast.Constant(constant):
                return constant
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [self.value(item, used) for item in items]
            case ast.Subscript(ast.Name("column"), ast.Constant(str(name))):
                return self._column(name, used)
            case ast.Name() | ast.Attribute():  # such as key_resp.rt
                return self._column(ast.unparse(node), used)
            case ast.UnaryOp(ast.USub(), inner):
                return -_numeric(self.value(inner, used), used)
            case ast.Call(ast.Name("abs"), [inner]) | ast.Call(ast.Attribute(inner, "abs"), []):
                return abs(_numeric(self.value(inner, used), used))
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                first, second = (_numeric(self.value(side, used), used) for side in (left, right))
                return _ARITHMETIC[type(operation)](pd.Series(first, used.index), second)
        raise _not_understood(node)

    def _column(self, name: str, used: pd.Series) -> pd.Series:
        if (key := read.column_key(name)) not in self.cells.raw:
            raise InputError(
                f"{unknown('column', name, self.cells.raw.columns)} Text goes in quotes."
            )
        column = self.cells[key]
        read.refuse_cells(column, used & read.are_errors(column), "an error of the spreadsheet")
        return column

    def _method(
        self, node: ast.expr, owner: ast.expr, name: str, arguments: list, used: pd.Series
    ) -> pd.Series:
        match owner, name, arguments:
            case _, "isna" | "isnull" | "notna" | "notnull", []:
                column = self.value(owner, used)
                is_empty = _is_empty(column) if _is_column(column) else pd.isna(column)
                return pd.Series(is_empty == name.startswith("is"), used.index)
            case _, "isin", [values]:
                return self.holds(ast.Compare(owner, [ast.In()], [values]), used)
            case _, "between", [low, high]:
                return self.holds(ast.Compare(low, [ast.LtE(), ast.LtE()], [owner, high]), used)
            case ast.Attribute(inner, "str"), _, [ast.Constant(str(part))] if name in _TEXT_TESTS:
                if _is_column(column := self.value(inner, used)):
                    found = [bool(_TEXT_TESTS[name](text, part)) for text in texts(column)]
                    return _found(each_value(column, found), column, part)
        raise _not_understood(node)

    def _compare(
        self, node: ast.expr, relation: ast.cmpop, left: Any, right: Any, used: pd.Series
    ) -> pd.Series:
        if not (isinstance(left, pd.Series) or isinstance(right, pd.Series)):
            raise _not_understood(node)
        if type(relation) in _ORDERINGS:
            return _ORDERINGS[type(relation)](*_comparable(left, right, used))
        column, other = (left, right) if isinstance(left, pd.Series) else (right, left)
        equal = pd.Series(False, used.index)
        for value in other if isinstance(other, list) else [other]:
            equal |= _equal(column, value, used)
        return equal if isinstance(relation, ast.Eq | ast.In | ast.Is) else ~equal


def _is_empty(column: pd.Series) -> pd.Series:
    """Among numbers, "NA" and "none" stand for no number. Among names they may be names."""
    is_empty = is_nothing(column)
    if (~is_empty & as_numbers(column).isna()).any():
        why = "which may be a name or stand for nothing. Compare the column with it, or with ''"
        read.refuse_cells(column, is_empty & (read.keys(column) != ""), why)
    return is_empty


def _numeric(value: Any, used: pd.Series) -> Any:
    if _is_column(value):
        return read.numbers(value, used)
    if isinstance(value, pd.Series | int | float):
        return value
    number = as_number(str(value))
    if pd.isna(number):
        raise InputError(f"{value!r} is neither a number nor a date such as '2024-01-31'.")
    return number


def _is_date(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?", value))


def _comparable(left: Any, right: Any, used: pd.Series) -> tuple[Any, Any]:
    if _is_date(left) and _is_column(right):
        return _comparable(right, left, used)[::-1]
    if not (_is_date(right) and _is_column(left)):
        if _is_column(left):
            # The constant first, so that a date in another spelling is not blamed on the column.
            right = _numeric(right, used)
        return _numeric(left, used), _numeric(right, used)
    if pd.isna(date := pd.to_datetime(right, errors="coerce")):
        raise InputError(f"There is no date {right}.")
    times = read.dates(left, used)
    # A day without a time stands for the whole of it.
    return (times if ":" in right else times.dt.normalize()), date


def _equal(column: pd.Series, other: Any, used: pd.Series) -> pd.Series:
    if _is_column(column) and _is_column(other):
        return (read.keys(column) == read.keys(other)) & (read.keys(column) != "")
    if not _is_column(column) or isinstance(other, pd.Series):
        return _numeric(column, used) == _numeric(other, used)
    if other in (None, ""):
        return read.keys(column) == "" if other == "" else _is_empty(column)
    if isinstance(other, bool):
        return read.truths(column, used) == other
    if _is_date(other):
        return _found(operator.eq(*_comparable(column, other, used)), column, other)
    key = read.value_key(other)
    same = each_value(column, [read.value_key(text) == key for text in texts(column)])
    if isinstance(other, int | float) and abs(other) < 2**53:
        same |= as_numbers(column).fillna(read.shares(column)) == other
    return _found(same, column, other)


def _found(rows: pd.Series, column: pd.Series, value: object) -> pd.Series:
    """A value that occurs nowhere is more likely a slip than meant."""
    if not rows.any():
        present = [repr(text[:30]) for text in column.unique()[:12] if text]
        raise InputError(f"No cell of {column.name} has {value!r}. It has {', '.join(present)}.")
    return rows
