"""Keeping a check's runs out of the team's experiment tracker, by each tracker's own switch."""

from collections.abc import Mapping
from typing import NamedTuple


class Tracker(NamedTuple):
    offline: dict[str, str]
    other_switches: tuple[str, ...] = ()  # with which the user may have chosen already


TRACKERS = (
    Tracker({"WANDB_MODE": "offline"}, ("WANDB_DISABLED",)),
    Tracker({"MLFLOW_TRACKING_URI": "mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}),
    Tracker({"COMET_MODE": "offline", "COMET_START_ONLINE": "0"}),
    Tracker({"NEPTUNE_MODE": "offline"}),
    Tracker({"CLEARML_OFFLINE_MODE": "1"}),
    Tracker({"SWANLAB_MODE": "offline"}),
)


def offline_switches(environment: Mapping[str, str]) -> dict[str, str]:
    switches = {}
    for tracker in TRACKERS:
        if not any(name in environment for name in (*tracker.offline, *tracker.other_switches)):
            switches.update(tracker.offline)
    return switches
