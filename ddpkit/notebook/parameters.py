"""Check a notebook's papermill parameters, in the cell after the one that sets them.

    validate(globals(), script=text, world_sizes=list_of(whole(1)), on_cpu=flag, timeout=optional(number(0)))

papermill hands over `false`, `1e-3` and `2,4` as strings, and only warns of a misspelt name. A rule
takes a value as it was typed and returns it as the notebook needs it, or raises ValueError with what
it expected.
"""

import ast
import difflib
import math
import shlex
from collections.abc import Callable, Collection, MutableMapping
from typing import Any

from ..records.errors import BadInput

Rule = Callable[[Any], Any]
INJECTED_HEADER = "# Parameters"  # the first line of the cell that papermill adds


class BadParameter(BadInput):
    """A parameter has an unknown name or a value that its rule refuses."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of frames that would all be ours."""
        return [f"BadParameter: {self}"]


def validate(namespace: MutableMapping[str, Any], /, **rules: Rule) -> None:
    """Replace each named variable of the notebook by its checked value, or raise BadParameter."""
    for name in _just_assigned(namespace.get("_ih", []), rules):
        if name not in rules:
            close = difflib.get_close_matches(name, rules, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the parameters are {', '.join(rules)}"
            raise BadParameter(f"there is no parameter named {name}; {hint}")
    checked = {}
    for name, rule in rules.items():
        if name not in namespace:
            raise BadParameter(f"{name} is not set; run the parameters cell first")
        try:
            checked[name] = rule(namespace[name])
        except ValueError as expected:
            raise BadParameter(f"{name} must be {expected}, not {namespace[name]!r}") from None
    namespace.update(checked)


def _just_assigned(cells: list[str], known: Collection[str]) -> list[str]:
    """The names set by the cell that ran before this one, if that was a cell of parameters.

    The namespace cannot tell a misspelt parameter from any other variable, but the history can.
    """
    source = cells[-2] if len(cells) > 1 else ""
    if source.startswith(INJECTED_HEADER + "\n"):
        # Not parsed: papermill writes `-p world-size 3` as `world-size = 3`.
        lines = [line for line in source.splitlines()[1:] if " = " in line and not line[0].isspace()]
        return [line.partition(" = ")[0] for line in lines if not line.startswith("#")]
    names = []
    try:
        for statement in ast.parse(source).body:
            if not isinstance(statement, ast.Assign):
                return []
            ast.literal_eval(statement.value)
            names += [ast.unparse(target) for target in statement.targets]
    except (SyntaxError, ValueError):
        return []
    return names if 2 * len(set(names) & set(known)) >= len(known) else []


def whole(least: int, most: int | None = None) -> Rule:
    """A whole number, also when typed as `"3"` or `1e3`."""
    expected = f"a whole number from {least} " + ("up" if most is None else f"to {most}")

    def rule(value: Any) -> int:
        amount = _amount(value, expected)
        if amount != int(amount) or amount < least or (most is not None and amount > most):
            raise ValueError(expected)
        return int(amount)

    return rule


def number(above: float) -> Rule:
    """A finite number greater than `above`, also when typed as `"1e-3"`."""
    expected = f"a number above {above}"

    def rule(value: Any) -> float:
        amount = _amount(value, expected)
        if amount <= above:
            raise ValueError(expected)
        return float(amount)

    return rule


def _amount(value: Any, expected: str) -> float:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    try:
        amount = float(value) if isinstance(value, str | float) else math.nan
    except ValueError:
        amount = math.nan
    if not math.isfinite(amount):
        raise ValueError(expected)
    return amount


def flag(value: Any) -> bool:
    """True or false in any case, and yes or no, on or off, 1 or 0."""
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def choice(*options: str) -> Rule:
    """One of some lower-case words, typed in any case."""

    def rule(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return word

    return rule


def text(value: Any) -> str:
    """Any text. papermill turns `-p name 7` into a number, so numbers are turned back."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("text")
    return str(value)


def words(value: Any) -> list[str]:
    """A command line: a list, a list typed as text, or one string split as a shell would."""
    expected = "a list of arguments, or a command line with its quotes closed"
    try:
        if isinstance(value, str):
            value = ast.literal_eval(value) if value.lstrip().startswith("[") else shlex.split(value)
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [str(item) if isinstance(item, bool) else text(item) for item in items]
    except (SyntaxError, ValueError):
        raise ValueError(expected) from None


def list_of(each: Rule) -> Rule:
    """One or more values, typed as `2`, `2,4`, `2 4`, `(2, 4)` or `[2, 4]`."""

    def rule(value: Any) -> list[Any]:
        if isinstance(value, str):
            value = [item.strip("'\"") for item in value.strip().strip("[]()").replace(",", " ").split()]
        items = value if isinstance(value, list | tuple) else [value]
        try:
            return [each(item) for item in items or [None]]
        except ValueError as expected:
            raise ValueError(f"a list of one or more values, each {expected}") from None

    return rule


def optional(otherwise: Rule) -> Rule:
    """None, also when typed as `none`, `null` or nothing; or what the other rule takes."""

    def rule(value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null")):
            return None
        try:
            return otherwise(value)
        except ValueError as expected:
            raise ValueError(f"None or {expected}") from None

    return rule
