"""What each lesson's prose says, as patterns in its outputs."""

import re

# Patterns that a lesson's outputs must show, in this order.
CLAIMS = {
    "00": [
        r"the notebook's visitors: \[\]",
        r"\[rank 1\] weight 20.0, gradient 2.0",
        r"\[ranks 0.*\] weight 10.0, gradient (1.5|2.0)",
        r"accuracy on held-back images: 9\d",
        "the replicas are equal: True",
        "ok: no fault found in 2 runs",
        r"error\[rank-failed\]: rank 1 raised ZeroDivisionError",
        "A and B differ",
    ],
    "01": [
        r"run 1: rank 0 draws (0\.\d+)\nrun 2: rank 0 draws (?!\1)0\.\d+",
        r"error\[unseeded-rng\].*\(confirmed\)",
        r"note\[flags-not-inherited\]",
        r"the child has seed 123 and draws (0\.\d+)\nthe parent has seed 123 and draws \1",
        "bit-identical",
        r"seed: dropout mask the same on all ranks.*seed \+ rank: dropout mask differs by rank",
        "A and B differ",
    ],
    "02": [
        "rank 0 waits in broadcast while rank 1 waits in barrier",
        "the broadcast returned",
        r"\[('stopped after epoch \d+'), \1\]",
        r"error\[collective-mismatch\].*rank 0 waits in all_reduce",
        "still training",
        "the same on every rank",
        r"error\[collective-mismatch\].*averaging gradients",
        r"\['2 steps', '3 steps'\]",
        r"error\[collective-mismatch\].*wrapper's forward",
        r"accuracy \d+%",
        "the ranks wait for each other",
        "A failed and B finished",
        "help: every rank must call broadcast",
        "a short timeout: Timed out",
        "monitored_barrier: .*Rank 1",
    ],
    "03": [
        r"error\[replica-drift\].*around the DDP wrapper",
        "through .module: 0 gradient all-reduces",
        "through the wrapper: 100 gradient all-reduces",
        r"by digit +[1-5]\d\.\d% +9\d\.\d%",
        "the replicas are equal at every step: True",
        r"error\[replica-drift\].*learning rate",
        r"with_scheduler: .*finished\n(?!error)",
    ],
    "04": [
        r"^0 of [\d,]+ gradient elements differ",
        r"^[1-9][\d,]* of [\d,]+ gradient elements differ.*\nthe random streams are the same: True",
        r"error\[graph-changed\]",
        "bit-identical",
        r"^[2-9] graphs\n0 of",
        r"^1 graph\n0 of",
        "the random streams are the same: False",
        "after a compiled call, the hook has fired 0 times",
        "after an eager call, the hook has fired 1 time",
        r"graphs; the first break: .*item",
    ],
    "05": [
        r"deterministic=False: (?!1 )\d+ distinct.*deterministic=True: 1 distinct",
        "the first loss is the same in all runs: True",
        r"the losses first differ at step: \d+",
        r"error\[nondeterministic-op\]: index_put.*\(confirmed\)",
        "bit-identical",
        "SIMULATED",
        r"with only cudnn.deterministic:\n(  predicted: .*\n)*  predicted: .*bilinear",
        r"with only use_deterministic_algorithms:\n  predicted: .*bicubic.*\n(?!  predicted)",
    ],
    "06": [
        "No sampler: 72 repeated, 0 missed",
        r"error\[data-overlap\]",
        "all ranks got the same batches: True",
        "the sampler agrees: True",
        r"error\[stale-shuffle\]",
        r"A seed for each rank: [1-9]\d* repeated, [1-9]\d* missed",
        r"other ranks train on [1-9]",
        r"Done right: 0 repeated, 0 missed>\n(?!error)",
        r"two runs are identical: \[True, True, True\]",
    ],
    "06a": [
        "Expected to have finished reduction",
        r"did not receive grad for rank \d: 2 3",
        r"error\[ddp-misuse\]: parity.weight, parity.bias got no gradient",
        r"2  parity.weight  NO GRADIENT\n3  parity.bias +NO GRADIENT\n4  digit.weight +ready",
        "train: .* finished$",
        r"error\[non-finite\]: NaN begins at step 4 on rank [1-7], in the forward pass: div",
        r"rank 0's loss is first NaN at step 5\n(.*step 5\n)*.*step 4",
        r"readers_come_late: .*finished",
        r"error\[file-race\]: rank 0 writes lucky.pt and rank \d reads it",
        r"error\[file-race\]: rank 0 writes unlucky.pt",
        "also seen: .* raised FileNotFoundError",
        "hand_over: .* finished$",
        "A and B differ",
    ],
    "06b": [
        r"the largest difference in a weight: 0\.[0-9]*[1-9]",
        "the optimizer's state, the learning rate's schedule and the generators did not come back",
        r"Adam with its state: the median weight moves by 0\.[0-5]",
        "a new Adam: the median weight moves by 1.00",
        r"one at step \d+: the generators did not come back",
        r"the generators, on ranks? 1\b",
        r"the largest difference in a weight: (0$|\S+e-0[5-9])",
        "a resumed run is the same run",
        "A and B differ",
    ],
    "07": ["`a.py` does not finish", *(f"`{name}.py` finishes, but" for name in "bcd")],
}


def assert_shown_in_order(claims, text):
    for claim in claims:
        found = re.search(claim, text, re.MULTILINE)
        assert found, f"no output shows {claim!r} in:\n{text}"
        text = text[found.end() :]
