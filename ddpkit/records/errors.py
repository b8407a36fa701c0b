"""The errors that a user can mend by changing what they handed us."""


class BadInput(ValueError):
    """An argument, script or option that cannot be used. The message names the cause."""


class BadRecord(BadInput):
    """A folder that does not hold a readable run."""
