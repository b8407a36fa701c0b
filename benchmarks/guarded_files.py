"""What guarding the user's files adds to a check, in a folder with 20 GB of data and 100,000 files."""

import os
import tempfile
from pathlib import Path
from statistics import median

from _measuring import SMALL_JOB, seconds, show

import ddpkit

FILES, GIGABYTES, ROUNDS = 100_000, 20, 5
READS_AND_SAVES = """
    import numpy, pathlib
    numpy.memmap("data.bin", mode="r")[::1_000_000].sum()
    [pathlib.Path(f"data/{number}").read_bytes() for number in range(1000)]
    torch.save(torch.ones(1_000_000), f"checkpoint-{os.environ['RANK']}.pt")
"""

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("train.py").write_text("import os" + SMALL_JOB + READS_AND_SAVES)
    Path("data").mkdir()
    for number in range(FILES):
        Path("data", str(number)).write_text("sample")
    with open("data.bin", "wb") as data:
        data.truncate(GIGABYTES * 10**9)  # sparse, but copying or hashing it would still read it all

    def check(in_place: bool) -> float:
        return seconds(lambda: ddpkit.check("train.py", world_size=2, in_place=in_place))

    check(in_place=True)
    rounds = [(check(in_place=True), check(in_place=False)) for _ in range(ROUNDS)]
    os.chdir("/")

plain, guarded = map(median, zip(*rounds))
show("a check with --in-place", f"{plain:.2f} s")
show(
    "a check that guards the files", f"{guarded:.2f} s, {guarded - plain:+.2f} s", "+1 s", guarded - plain < 1
)
