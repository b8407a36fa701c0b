"""Leaving one rank of those that a launcher starts. This needs no torch: it comes before the script."""

import os
from typing import Any

from ..settings import settings

SIZE_VARIABLES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE")


def leave_one_rank(header: dict[str, Any]) -> None:
    """Rank 0 is told that it is alone, and the others end before they have done anything."""
    if "ranks" not in settings.scale or header.get("role") != "rank":
        return
    if header["slot"] > 0:
        os._exit(0)
    header["world_size"] = 1
    os.environ.update({name: "1" for name in SIZE_VARIABLES if name in os.environ})
