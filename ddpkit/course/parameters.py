"""Rules for a notebook's parameters. Copies of the notebooks import these names from here."""

from ..notebook.parameters import (
    BadParameter,
    choice,
    flag,
    list_of,
    number,
    optional,
    text,
    validate,
    whole,
    words,
)

__all__ = [
    "BadParameter",
    "choice",
    "flag",
    "list_of",
    "number",
    "optional",
    "text",
    "validate",
    "whole",
    "words",
]
