"""Notebook parameters, as papermill and people really hand them over."""

import pytest

from ddpkit.notebook import parameters as p

RULES = {"world_size": p.whole(2, 8), "lr": p.number(0)}


@pytest.mark.parametrize(
    ("rule", "typed", "meant"),
    [
        (p.flag, "false", False),
        (p.flag, "True", True),
        (p.flag, 0, False),
        (p.number(0), "1e-3", 0.001),
        (p.number(0), 2, 2.0),
        (p.whole(1), "3", 3),
        (p.whole(1), "1e3", 1000),
        (p.list_of(p.whole(1)), "2,4", [2, 4]),
        (p.list_of(p.whole(1)), "[2, 4]", [2, 4]),
        (p.list_of(p.whole(1)), "(2, 4)", [2, 4]),
        (p.list_of(p.whole(1)), 2, [2]),
        (p.choice("cpu", "cuda"), " CPU", "cpu"),
        (p.optional(p.number(0)), "None", None),
        (p.optional(p.number(0)), "2.5", 2.5),
        (p.text, 7, "7"),
        (p.words, "--name 'a b'", ["--name", "a b"]),
        (p.words, '["--lr", 0.1]', ["--lr", "0.1"]),
        (p.words, "", []),
    ],
)
def test_values_as_people_type_them(rule, typed, meant):
    namespace = {"x": typed}
    for _ in range(2):  # the cell may be run again
        p.validate(namespace, x=rule)
        assert namespace["x"] == meant
        assert type(namespace["x"]) is type(meant)


@pytest.mark.parametrize(
    ("rule", "typed"),
    [
        (p.flag, "maybe"),
        (p.whole(2, 8), 1),
        (p.whole(2, 8), 9),
        (p.whole(0), 2.5),
        (p.whole(0), True),
        (p.whole(0), "two"),
        (p.number(0), "nan"),
        (p.number(0), 0),
        (p.list_of(p.whole(1)), "2,x"),
        (p.list_of(p.whole(1)), "[]"),
        (p.choice("cpu"), "gpu"),
        (p.words, "'unclosed"),
        (p.text, None),
    ],
)
def test_a_bad_value_is_refused_by_name(rule, typed):
    with pytest.raises(p.BadParameter, match=r"^knob must be .+, not "):
        p.validate({"knob": typed}, knob=rule)


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("# Parameters\nword_size = 3\n", "word_size"),
        ("# Parameters\nworld-size = 3\n", "world-size"),
        ("wrold_size = 3  # edited by hand\nlr = 0.1", "wrold_size"),
    ],
)
def test_a_misspelt_name_is_refused(cell, name):
    with pytest.raises(p.BadParameter, match=f"named {name}; did you mean world_size"):
        p.validate({"_ih": ["", cell, "validate()"], "world_size": 2, "lr": 0.1}, **RULES)


@pytest.mark.parametrize("cell", ["answer = 42", "lr = 0.1\nmodel = build()", "%time pass", ""])
def test_other_variables_of_a_live_kernel_are_not_parameters(cell):
    history = ["", "# Parameters\nmended_since = 1\n", cell, "validate()"]
    namespace = {"_ih": history, "world_size": "3", "lr": 0.1, "answer": 42}
    p.validate(namespace, **RULES)
    assert namespace["world_size"] == 3
