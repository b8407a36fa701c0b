"""From a click on Run to the verdict on screen, in JupyterLab, for a small eager job on two ranks.

Needs the dev extra, and chromium on PATH.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

TESTS = Path(__file__).resolve().parents[1] / "tests"
CLICKS = 10
TARGET_SECONDS = 2.0
CELL = f"""\
import sys; sys.path.append({str(TESTS)!r})
import ddpkit, shown_jobs
ddpkit.explore(shown_jobs.train, {{"lr": [0.1, 0.01]}}, kwargs={{"steps": 50}})"""

# Timed inside the page, so that Playwright's own polling is not counted.
CLICK_AND_TIME = """button => new Promise(resolve => {
    const panel = button.closest(".ddpkit-panel"), began = performance.now();
    let cleared = false, verdict = null;
    const observer = new MutationObserver(() => {
        const shown = panel.querySelector(".ddpkit-outcome"), seconds = (performance.now() - began) / 1000;
        cleared ||= !shown;
        if (cleared && shown) verdict ??= seconds;
        if (verdict && !button.disabled) { observer.disconnect(); resolve([verdict, seconds]); }
    });
    observer.observe(panel, {childList: true, attributes: true, subtree: true});
    button.click();
})"""


def main() -> None:
    sys.path.append(str(TESTS))
    from jupyter_lab import jupyter_lab

    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as lab:
        lab.open("benchmark.ipynb", [CELL])
        output = lab.run_cell(0)
        expect(output.get_by_role("button", name="Run again")).to_be_enabled()
        run = output.get_by_role("button", name="Run", exact=True)
        verdicts, wholes = zip(*(run.evaluate(CLICK_AND_TIME) for _ in range(CLICKS)))
        expect(output).to_contain_text("A and B differ")
    print(f"two runs of 50 steps on 2 ranks, {CLICKS} clicks once warm")
    print(
        f"click to verdict: median {statistics.median(verdicts):.2f} s, worst {max(verdicts):.2f} s "
        f"(target: under {TARGET_SECONDS:g} s)"
    )
    print(f"click to the last tab's figure: median {statistics.median(wholes):.2f} s")


if __name__ == "__main__":
    main()
