"""The HTML of questions and exercise results.

It needs no script, widget or style sheet, so it works in an untrusted notebook and in a handout, and it
inherits the text colour, so it reads in any theme.
"""

import html
import re


def prose(text: str) -> str:
    """Escaped text in which `backticks` mark code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text, quote=False))


def card(colour: str, label: str, headline: str, body: str = "") -> str:
    style = f"border-left:4px solid {colour};background-color:rgba(128,128,128,0.08);padding:8px 12px"
    title = f'<b style="color:{colour}">{prose(label)}</b> {prose(headline)}'
    return f'<div style="{style};max-width:56em;line-height:1.5"><div>{title}</div>{body}</div>'


def folded(summary: str, body: str) -> str:
    """A line that opens when clicked."""
    line = f'<summary style="cursor:pointer;display:list-item">{prose(summary)}</summary>'
    return f'<details style="margin-top:6px">{line}<div style="margin:4px 0 8px 1.2em">{body}</div></details>'
