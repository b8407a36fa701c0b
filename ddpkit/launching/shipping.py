"""Carrying a cell's function to the ranks, and their results back. Both pass through a private folder."""

import importlib
import inspect
import io
import marshal
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..records.errors import BadInput
from . import cells

GLOBAL_GENERATORS = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]


class _MainGlobals(dict[str, Any]):
    """Arrives as the rank's own `__main__`, which is where the compiler looks for a function's globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("__main__:__dict__",)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the classes and source files that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.files: set[str] = set()
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()  # cloudpickle's stand-ins

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file name, and with it the user's line
            code = cells.as_shown(value)
            self.files.add(code.co_filename)
            return marshal.loads, (marshal.dumps(code),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # as torch.backends.cudnn is
            return importlib.import_module, (value.__name__,)
        if name := _global_generator(value):
            return pkgutil.resolve_name, (name,)
        reduced = _from_gpu(value) or super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes.append(value)
        return reduced


def _global_generator(value: Any) -> str:
    """`from random import shuffle` binds the kernel's generator, and a copy would carry its seed along."""
    for module, attribute in GLOBAL_GENERATORS:
        if module in sys.modules and value is getattr(sys.modules[module], attribute):
            return f"{module}:{attribute}"
    return ""


def _from_gpu(value: Any) -> Any:
    """Tensors travel on the CPU, so that neither side starts CUDA on the other's device."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or not value.is_cuda:
        return None
    moved = value.detach().cpu()
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter, (moved, value.requires_grad)
    return moved.requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes, list[type], dict[str, str]]:
    """The payload, the classes in it, and the names of the cells that it came from."""
    buffer = io.BytesIO()
    packer = _Packer(buffer)
    try:
        packer.dump((function, args, kwargs))
    except Exception as error:
        named = {name_of(function): function}
        named |= {f"args[{place}]": value for place, value in enumerate(args)}
        named |= {f"kwargs[{key!r}]": value for key, value in kwargs.items()}
        name, value = _culprit(named, set()) or (name_of(function), function)
        raise BadInput(
            f"cannot send {name} (a {type(value).__name__}) to the ranks: {error}; "
            "create it inside the function"
        ) from None
    classes, sources = list(packer.classes), cells.sources(packer.files)
    packer.dump((classes, sources))
    return buffer.getvalue(), classes, {file: name for file, (name, _) in sources.items()}


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _culprit(named: dict[str, Any], seen: set[int]) -> tuple[str, Any] | None:
    """The innermost variable that will not pickle."""
    for name, value in named.items():
        if id(value) not in seen:
            seen.add(id(value))
            try:
                cloudpickle.dumps(value)
            except Exception:
                return _culprit(dict(_parts(name, value)), seen) or (name, value)
    return None


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        codes = [value.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            yield from (
                (f"`{used}`", value.__globals__[used]) for used in code.co_names if used in value.__globals__
            )
        yield from ((f"`{used}`", held) for used, held in inspect.getclosurevars(value).nonlocals.items())
        yield from (
            (f"the default of `{p.name}`", p.default) for p in inspect.signature(value).parameters.values()
        )
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif hasattr(value, "__dict__"):
        yield from ((f"{name}.{key}", item) for key, item in vars(value).items())
        yield f"the class of {name}", type(value)


def unpack(path: Path) -> tuple[Any, Any, Any, list[type], dict[str, tuple[str, list[str]]]]:
    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        return *unpickler.load(), *unpickler.load()


def write_result(result: Any, classes: list[type], path: Path) -> None:
    """A class that came from the notebook goes back as a reference, and leaves the original untouched."""
    numbers = {id(kind): number for number, kind in enumerate(classes)}
    wrapper = sys.modules["torch"].nn.parallel.DistributedDataParallel

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, wrapper):  # it cannot exist without its process group
                return operator.getitem, ([value.module], 0)
            return _from_gpu(value) or super().reducer_override(value)

    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        try:
            Pickler(file).dump(result)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            name, value = _culprit({"the result": result}, set()) or ("the result", result)
            raise BadInput(
                f"cannot send {name} (a {type(value).__name__}) back from the rank: {error}"
            ) from None
    unfinished.rename(path)


def read_result(path: Path, classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    with path.open("rb") as file:
        return Unpickler(file).load()
