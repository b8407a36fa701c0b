"""The colours that figures and HTML share. Apart from style.py, so that text needs no matplotlib."""

# After Okabe and Ito's set for colour-blind readers, less the two that vanish on white or on black.
RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b61c9", "#7f7f7f")
GOOD, BAD, UNSURE = "#2e8b57", "#d6392f", "#b07d00"
INK, MUTED, FAINT = "#222222", "#6b6b6b", "#e4e4e4"


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def side_style(side: int) -> dict[str, str]:
    """For whole runs drawn over each other. No rank has these colours."""
    looks = ((INK, "o", "-"), ("#d55e00", "x", "--"), ("#8e44ad", "+", "-."), (MUTED, "1", ":"))
    return dict(zip(("color", "marker", "linestyle"), looks[side % len(looks)]))
