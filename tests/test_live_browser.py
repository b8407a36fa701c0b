"""Live ranks in real JupyterLab."""

import re

import pytest
from jupyter_lab import CHROMIUM, jupyter_lab
from playwright.sync_api import expect

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

CELLS = [
    "%load_ext ddpkit",
    "%%ranks\nimport os, time\nprint('waiting')\nwhile not os.path.exists('gate'): time.sleep(0.05)\n"
    "x = torch.tensor([1.0, rank, 3.0])\nx",
    "%%ranks\nif rank == 0:\n    dist.broadcast(x, src=0)\ndist.barrier()",
    "%%ranks\nfrom tqdm import tqdm\nfor _ in tqdm(range(3)): dist.broadcast(x, src=0)\n"
    "print('<b>$1 $2</b>')\nx",
    "%%ranks 1\nimport matplotlib.pyplot as plt\nplt.figure(figsize=(3, 1))\nplt.plot(x);",
]


def test_a_notebook_goes_on_after_a_deadlock(tmp_path):
    with jupyter_lab(tmp_path) as lab:
        lab.open("live.ipynb", CELLS)
        lab.run_cell(0)
        output = lab.run_cell(1)
        expect(output).to_contain_text("waiting")  # while the cell still runs
        (tmp_path / "gate").touch()
        expect(output).to_contain_text("the ranks differ in 1 of 3 elements")
        expect(lab.run_cell(2)).to_contain_text(re.compile(r"cell 3, line 3\s+dist.broadcast"))
        output = lab.run_cell(3)
        for text in ("the same on every rank", "3/3", "<b>$1 $2</b>"):
            expect(output).to_contain_text(text)
        expect(lab.run_cell(4).locator("img")).to_be_visible()
