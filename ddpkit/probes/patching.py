"""Observing a function from outside, with no effect on its result or on torch.compile."""

import functools
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any, TypeVar

import torch

from .internals import private
from .journal import journal

F = TypeVar("F", bound=Callable[..., Any])
Observation = Generator[None, Any, None]
Observer = Callable[..., Observation]

_observers: dict[
    tuple[int, str, int], list[Observer]
] = {}  # by the owner's id, the name and the wrapper's id


def uncompiled(function: F, *, callees_too: bool = True) -> F:
    """Keep Dynamo from compiling a probe that happens to run inside compiled code."""
    action = private("FrameAction")
    strategy = private("ExecStrategy")(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    private("set_exec_strategy")(function.__code__, strategy)
    return function


def observe(owner: Any, name: str, observer: Observer) -> None:
    """Run `observer` around each call of `owner.name`. It gets the arguments, and the result from `yield`.

    Observers of one function share one wrapper, which keeps tracebacks short. The newest is the outermost.
    """
    original = getattr(owner, name)
    if installed := _observers.get((id(owner), name, id(original))):
        installed.append(observer)
        return
    observers = [observer]

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        observations = _begin_all(observers, args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            for observation in observations:
                _resume(observation, None, error)
            raise
        for observation in observations:
            if observation is None:  # the function took arguments that the observer would not
                _report_new_signature(owner, name)
            _resume(observation, result, None)
        return result

    if isinstance(owner, ModuleType):  # pickle looks a function up by these
        observed.__module__, observed.__qualname__ = owner.__name__, name
    _observers[id(owner), name, id(observed)] = observers
    setattr(owner, name, uncompiled(observed, callees_too=False))


@uncompiled
def _begin_all(observers: list[Observer], args: Any, kwargs: Any) -> list[Observation | None]:
    """Innermost first, which is the order in which they end."""
    observations = [_begin(observer, args, kwargs) for observer in reversed(observers)]
    return observations[::-1]


@uncompiled
def _begin(observer: Observer, args: Any, kwargs: Any) -> Observation | None:
    try:
        observation = observer(*args, **kwargs)
    except TypeError:  # if the arguments are wrong, the function itself will complain of them
        return None
    _resume(observation, None, None)
    return observation


@uncompiled
def _report_new_signature(owner: Any, name: str) -> None:
    target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    journal.skipped(f"calls of {target} were not watched: it takes other arguments than ddpkit expects")


@uncompiled
def _resume(observation: Observation | None, result: Any, error: BaseException | None) -> None:
    """A probe that fails must not fail the job; the record says what was missed."""
    if observation is None:
        return
    try:
        if error is None:
            observation.send(result)
        elif isinstance(error, StopIteration):
            observation.send(StopIteration)
        else:
            observation.close()
    except StopIteration:
        pass
    except Exception as failure:
        journal.skipped(f"a probe failed and missed a call: {failure!r}")
