"""A check costs the user nothing: whatever the job does to a file that was there, the file comes back.

    job ── "I am about to write out/ckpt.pt" ──▶ listening ──▶ originals: keep a copy first
        ◀───────────────── "go on" ───────────────┘
    between runs, and at the end:  guard ──▶ originals: put it back
                                         ──▶ leftovers: which new files stay

Nothing is scanned or copied ahead, so data that the job only reads costs nothing.
"""
