"""Where the lessons and their data are. Copies of the notebooks import these names from here."""

from ..notebook.files import DATA, NOTEBOOKS, lessons

__all__ = ["DATA", "NOTEBOOKS", "lessons"]
