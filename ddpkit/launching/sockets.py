"""A private folder for a Unix socket, whose whole path has to fit in about 100 bytes."""

import tempfile

LONGEST_TEMPORARY_FOLDER = 70


def socket_folder() -> "tempfile.TemporaryDirectory[str]":
    is_short_enough = len(tempfile.gettempdir()) <= LONGEST_TEMPORARY_FOLDER
    return tempfile.TemporaryDirectory(prefix="ddpkit-", dir=None if is_short_enough else "/tmp")
