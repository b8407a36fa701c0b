"""Running a job that may fail, and picking among its findings."""

import ddpkit


def outcome_of(function, *args, **options):
    try:
        run = ddpkit.launch(function, args=args, **options)
    except ddpkit.JobFailed as failure:
        run = failure.run
    print(*run.findings, sep="\n")
    assert not [finding for finding in run.findings if "probe failed" in finding.headline]
    return run


def of_kind(outcome, kind):
    return [finding for finding in outcome.findings if finding.kind == kind]
