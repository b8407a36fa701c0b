"""The matcher on generated records, as Gloo leaves them and as NCCL does, where ranks run ahead."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpkit.diagnosis.hangs.standing import standing
from ddpkit.diagnosis.single_run import diagnose
from ddpkit.records.process import Process
from ddpkit.records.recording import Recording

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
backends = st.sampled_from(["gloo", "nccl"])


def record(programs, backend, finished=True):
    """Journals for one list of calls for each rank. A call's `line` is its place in the user's file."""
    processes = []
    for rank, program in enumerate(programs):
        events = [{"e": "start", "format": 1, "pid": rank, "time": 0.0, "role": "rank", "slot": rank}]
        for number, call in enumerate(program):
            name = call.get("name", str(call["members"]))
            events += [
                {
                    "e": "group",
                    "name": name,
                    "members": call["members"],
                    "backend": call.get("backend", backend),
                },
                {"e": "site", "id": number, "frames": [["train.py", call["line"], "", "main"]]},
                {"e": "call", "id": number, "site": number, "group": name, **call},
                number,
            ]
        events += [{"e": "end", "how": "returned"}] * finished
        processes.append(Process(f"rank-{rank}"))
        processes[-1].feed("".join(json.dumps(event) + "\n" for event in events).encode())
    recording = Recording(processes=processes)
    recording.settle_ranks()
    return recording


@st.composite
def schedules(draw):
    """A correct job: one global order of calls, of which each rank makes its share."""
    world = list(range(draw(st.integers(2, 6))))
    programs = [[] for _ in world]
    for line in range(1, draw(st.integers(2, 25))):
        members = sorted(draw(st.one_of(st.just(world), st.sets(st.sampled_from(world), min_size=2))))
        call = {"line": line, "members": members, "dtype": "float32", "sizes": [draw(st.integers(1, 3))]}
        op = draw(st.sampled_from(["all_reduce", "broadcast", "reduce", "all_gather", "barrier", "transfer"]))
        if op == "transfer":
            sender, receiver = draw(st.permutations(members))[:2]
            programs[sender].append({**call, "op": "send", "peer": receiver})
            programs[receiver].append({**call, "op": "recv", "peer": sender})
            continue
        call["root"] = draw(st.sampled_from(members)) if op in ("broadcast", "reduce") else None
        for rank in members:
            programs[rank].append({**call, "op": op})
    return programs


def pick_call(data, programs):
    rank = data.draw(st.sampled_from([rank for rank, program in enumerate(programs) if program]))
    return rank, data.draw(st.integers(0, len(programs[rank]) - 1))


@seeded
@given(schedules(), backends)
def test_a_correct_schedule_has_no_finding(programs, backend):
    assert diagnose(record(programs, backend)).findings == []


@seeded
@given(schedules(), backends, st.data())
def test_no_moment_of_a_correct_schedule_has_a_finding(programs, backend, data):
    so_far = [program[: data.draw(st.integers(0, len(program)))] for program in programs]
    assert standing(record(so_far, backend, finished=False)).fatal is None


@seeded
@given(schedules(), backends, st.data())
def test_one_changed_call_is_found_at_its_place(programs, backend, data):
    rank, place = pick_call(data, programs)
    call = programs[rank][place]
    changes = [{"dtype": "int32"}, {"sizes": [9]}]
    changes += [] if "peer" in call else [{"op": "scatter"}, {"reduce": "MAX"}, {"root": 99}]
    programs[rank][place] = {**call, **data.draw(st.sampled_from(changes))}
    [finding] = diagnose(record(programs, backend)).findings
    assert finding.kind == "collective-mismatch"
    assert rank in finding.ranks
    assert {at.line for at in finding.locations} == {call["line"]}


@seeded
@given(schedules(), st.data())
def test_a_rank_that_stops_early_under_nccl_is_found(programs, data):
    rank, place = pick_call(data, programs)
    missed = {call["line"] for call in programs[rank][place:]}
    del programs[rank][place:]
    [finding] = diagnose(record(programs, "nccl")).findings
    assert f"rank {rank} finished" in finding.headline
    assert {at.line for at in finding.locations} & missed


def reduce_on(name, line, **more):
    return {"op": "all_reduce", "name": name, "members": [0, 1], "line": line, **more}


@pytest.mark.parametrize("rounds_before", [0, 20])
def test_under_nccl_a_cycle_is_found_though_every_call_was_issued(rounds_before):
    in_step = [reduce_on("a", 7), reduce_on("b", 8)] * rounds_before
    programs = [
        [*in_step, reduce_on("a", 1), reduce_on("b", 2), reduce_on("a", 9)],
        [*in_step, reduce_on("b", 3), reduce_on("a", 4)],
    ]
    finding = standing(record(programs, "nccl", finished=False)).fatal
    assert "wait for each other" in finding.headline
    assert [(at.rank, at.line) for at in finding.locations] == [(0, 1), (1, 3)]


def test_under_nccl_a_ring_of_sends_is_found_though_the_receives_were_issued():
    ring = [
        [
            {"op": "send", "members": [0, 1, 2], "peer": (rank + 1) % 3, "line": 5},
            {"op": "recv", "members": [0, 1, 2], "peer": (rank - 1) % 3, "line": 6},
        ]
        for rank in range(3)
    ]
    assert {at.line for at in standing(record(ring, "nccl", finished=False)).fatal.locations} == {5}


def test_a_queued_nccl_call_does_not_hold_up_a_gloo_call():
    on_gpu, on_host = reduce_on("gpu", 1), reduce_on("host", 2, backend="gloo")
    assert standing(record([[on_gpu, on_host], [on_host]], "nccl", finished=False)).fatal is None


def test_a_thousand_ranks_fit_on_one_screen():
    world = list(range(1024))
    programs = [
        [{"op": "all_reduce" if rank % 7 else "barrier", "members": world, "line": 1}] for rank in world
    ]
    text = str(standing(record(programs, "nccl")).fatal)
    assert len(text.splitlines()) < 10
    assert len(text) < 1000
