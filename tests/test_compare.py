import functools
import shutil

import pytest
import torch
from support import batch, only_error, setup, sources, step
from torch import nn
from torch.utils.data import DataLoader

import ddpkit
from ddpkit.diagnosis.repeats.sizes import Size, size_between
from ddpkit.records.events import OpRuns

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")


def train(rank, world_size, change="", steps=4, hooks=False):
    def now(what):
        return change == what and number == 3 and rank == 1

    model, optimizer = setup(rank + (change == "initial weights"))
    if hooks:
        model.module[1].register_forward_hook(lambda module, args, out: [].append(out.detach().mean()))
    for number in range(1, steps + 1):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.2 if change == "update" and number == 3 else 0.1
        loss = model(batch() + now("batch")).square().mean() * (1 + now("gradients"))
        loss.backward()
        optimizer.step()
        ddpkit.log(one=torch.ones(()).nextafter(torch.tensor(1.0 + now("logged value"))))
    return {"ones": torch.ones(5) + torch.eye(5)[0] * (change == "result" and rank == 1)}


@pytest.mark.parametrize(
    ("stage", "at_step", "rank", "size"),
    [
        ("initial weights", 0, 0, None),
        ("batch", 3, 1, None),
        ("gradients", 3, 0, None),
        ("update", 3, 0, None),
        ("logged value", 3, 1, Size(1, 1, 2**-23, 1)),
        ("result", None, 1, Size(1, 5, 1.0, 2**23)),
    ],
)
def test_the_first_difference_is_placed(stage, at_step, rank, size, tmp_path):
    ddpkit.launch(train).save(tmp_path / "a")
    diff = ddpkit.compare(tmp_path / "a", ddpkit.launch(train, kwargs={"change": stage}))
    first = diff.first_difference
    assert (diff.identical, first.stage, first.step, first.rank, first.size) == (
        False,
        stage,
        at_step,
        rank,
        size,
    )
    assert "argument change" in diff.settings
    only_error(diff, "runs-differ")


def test_the_frame_has_a_row_for_each_rank_step_and_parameter():
    frame = ddpkit.compare(ddpkit.launch(train), ddpkit.launch(train, args=("update",))).to_frame()
    assert len(frame) == 2 * 4 * 4
    assert set(frame[frame.weights_differ].step) == {3, 4}
    assert set(frame[frame.gradient_differs].step) == {4}


def test_more_steps_or_more_ranks_is_a_difference():
    run = ddpkit.launch(train)
    assert ddpkit.compare(run, ddpkit.launch(train, kwargs={"steps": 5})).first_difference.step == 5
    alone = ddpkit.compare(run, ddpkit.launch(train, world_size=1))
    assert (alone.identical, alone.settings["world size"]) == (False, (2, 1))


def test_fifty_identical_steps_give_no_difference_even_op_by_op():
    a, b = (ddpkit.launch(train, kwargs={"steps": 50}, watch="ops", device="cpu") for _ in range(2))
    assert (ddpkit.compare(a, b).identical, ddpkit.compare(a, b).findings) == (True, [])
    hashes = [[row[2] for e in run._recording.ranks[1].all(OpRuns) for row in e.rows] for run in (a, b)]
    assert hashes[0] == hashes[1]
    assert len(hashes[0]) > 1000


def test_shared_hash_seeds_are_owned_up_to():
    run = ddpkit.launch(train)
    assert [finding.headline[:26] for finding in ddpkit.compare(run, run).findings] == [
        "hash order was not checked"
    ]


def test_ops_are_aligned_when_one_run_has_hooks():
    plain = ddpkit.launch(train, watch="ops")
    assert ddpkit.compare(plain, ddpkit.launch(train, kwargs={"hooks": True}, watch="ops")).identical
    first = ddpkit.compare(
        plain, ddpkit.launch(train, args=("gradients", 4, True), watch="ops")
    ).first_difference
    assert (first.op, first.backward, first.step, first.location.rank) == ("mul", False, 3, 1)


def test_a_racing_backward_op_is_traced_to_its_module_and_forward_line():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(64))

        def forward(self, indices):
            return self.table[indices]

    def job(rank, world_size):
        model, optimizer = setup(rank, lambda: nn.Sequential(nn.Identity(), Lookup()))
        for _ in range(20):
            step(
                lambda indices: model(indices) * torch.randn(400_000),
                optimizer,
                torch.randint(64, (400_000,)),
            )

    diff = ddpkit.compare(
        *(ddpkit.launch(job, world_size=1, threads=2, watch="ops", device="cpu") for _ in range(2))
    )
    first = diff.first_difference
    assert ("index_put" in first.op, first.backward, first.module) == (True, True, "1")
    assert sources(only_error(diff, "nondeterministic-op")) == "return self.table[indices]"


class Stack(nn.Sequential):
    def forward(self, inputs):  # inside DDP, Dynamo compiles only the user's own code
        return self[4](self[3](self[2](self[1](self[0](inputs)))))  # torch 2.9 gives up on a break in a loop


def everything(rank, world_size, backend=None, hook=False, whole_step=False):
    """Loader, dropout, convolution, attention and Adam: plenty for a probe to disturb."""

    def layers():
        attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True) if backend is None else nn.GELU()
        return Stack(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout(), attention, nn.Linear(4, 2))

    model, _ = setup(rank, layers)
    optimizer = torch.optim.Adam(model.parameters())
    if hook:
        model.module[1].register_forward_hook(lambda module, args, out: print(out.mean().item()))
    compiled = torch.compile(model, backend=backend) if backend and not whole_step else model
    take_step = torch.compile(step, backend=backend) if whole_step else step
    for inputs in DataLoader(torch.randn(12, 3, 4), 4, shuffle=True):
        ddpkit.log(loss=take_step(compiled, optimizer, inputs))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return model.state_dict(), torch.get_rng_state(), graphs


@functools.cache
def run_everything(watch, **options):
    world_size = 1 if options else 2  # each rank would compile the same graphs
    return ddpkit.launch(
        everything, kwargs=options, watch=watch, world_size=world_size, threads=1, device="cpu"
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "aot_eager", "whole_step": True},
        pytest.param({"backend": "inductor"}, marks=needs_compiler),
    ],
    ids=["eager", "whole step compiled", "inductor"],
)
def test_watching_changes_nothing(options):
    off, *watched = (run_everything(level, **options) for level in ("off", "steps", "ops"))
    assert bool(off.results[0][2]) == bool(options)
    for run in watched:
        assert all(finding.basis == "predicted" for finding in run.findings)
        assert run._recording.ranks[0].steps == 3
        assert ddpkit.compare(off, run).identical
        for name, tensor in off.results[-1][0].items():
            assert torch.equal(tensor, run.results[-1][0][name]), name
        assert run.results[0][2] == off.results[0][2]


@needs_compiler
def test_a_hook_that_changes_the_graphs_is_named():
    a, b = run_everything("steps", backend="inductor"), run_everything("steps", backend="inductor", hook=True)
    assert len(b.graphs) > len(a.graphs) > 0
    only_error(ddpkit.compare(a, b), "graph-changed")


def test_sizes_count_ulps_across_zero_and_in_bfloat16():
    tiny = torch.tensor(0.0).nextafter(torch.tensor(1.0))
    assert size_between(tiny, -tiny).ulps == 2
    assert size_between(torch.tensor([1.0, 2.0]).bfloat16(), torch.tensor([1.0, 4.0]).bfloat16()) == Size(
        1, 2, 2.0, 128
    )
    assert size_between(3, 5) == Size(1, 1, 2.0, None)
    assert size_between(torch.ones(2), torch.ones(3)) is None
