"""The questions of the checklist, in the order that it shows them. Each kind of finding answers one."""

from dataclasses import dataclass

QUESTIONS: list["Question"] = []


@dataclass(frozen=True)
class Question:
    name: str  # in the JSON
    claim: str  # what is true of a job that passes

    def __post_init__(self) -> None:
        QUESTIONS.append(self)


RANKS = Question("ranks", "No rank fails")
COLLECTIVES = Question("collectives", "Collectives pair up")
REPLICAS = Question("replicas", "Replicas hold the same weights")
DATA = Question("data", "Ranks train on different samples")
SHUFFLE = Question("shuffle", "No shuffle repeats its order")
FINITE = Question("finite", "Weights stay finite")
FILES = Question("files", "Ranks take turns with files")
REPEAT = Question("repeat", "Runs repeat bit for bit")
RESUME = Question("resume", "A resumed run is the same run")
SCALE = Question("scale", "More ranks give the same gradient")
DEVICES = Question("devices", "Tensors are on the right devices")
GPU = Question("gpu", "Runs repeat on a GPU")
EPOCH = Question("epoch", "An epoch's end is reached")
