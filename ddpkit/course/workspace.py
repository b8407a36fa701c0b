"""`ddpkit init` and `ddpkit lab`: a learner's own copy of the course."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..notebook.files import DATA, NOTEBOOKS, lessons
from ..notebook.kernel import need_lab_extra
from ..records.errors import BadInput
from ..records.finding import count

DEFAULT_FOLDER = Path("ddpkit-lessons")


def copy_course(folder: Path) -> str:
    """Copy whichever notebooks and data the folder lacks, and say what was done."""
    copied = kept = 0
    try:
        for source, home in ((NOTEBOOKS, folder), (DATA, folder / "data")):
            for file in sorted(filter(Path.is_file, source.rglob("*"))):
                relative = file.relative_to(source)
                if not any(part.startswith((".", "__")) for part in relative.parts):
                    if _create(home / relative, _for_a_learner(file)):
                        copied += 1
                    else:
                        kept += 1
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise BadInput(f"cannot copy the lessons to {folder}: {cause}") from None
    done = f"copied {count(copied, 'file')} to {folder}"
    return f"{done}, and left {kept} already there" if kept else done


def _for_a_learner(file: Path) -> bytes:
    """A notebook loses its outputs, which would answer each question before it is asked."""
    if file.suffix != ".ipynb":
        return file.read_bytes()
    notebook = json.loads(file.read_bytes())
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


def _create(file: Path, content: bytes) -> bool:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        stream = file.open("xb")  # refuses whatever is there, a dangling link too
    except FileExistsError:
        return False
    try:
        with stream:
            stream.write(content)
    except BaseException:
        file.unlink()  # or half a notebook would pass for the learner's work next time
        raise
    return True


def open_lab(arguments: Sequence[str]) -> NoReturn:
    """Become JupyterLab. The first argument is the folder unless it is an option; the rest are Jupyter's."""
    need_lab_extra("jupyterlab")
    named = bool(arguments) and not arguments[0].startswith("-")
    folder, options = (Path(arguments[0]), arguments[1:]) if named else (DEFAULT_FOLDER, arguments)
    print(copy_course(folder), flush=True)
    ours = {
        "--ServerApp.root_dir": folder.resolve(),
        "--LabApp.default_url": f"/lab/tree/{lessons()[0].name}",
    }
    given = {option.partition("=")[0] for option in options}
    defaults = [f"{name}={value}" for name, value in ours.items() if name not in given]
    if os.geteuid() == 0 and not given & {"--allow-root", "--ServerApp.allow_root"}:
        defaults.append("--allow-root")  # rented containers have no other user; the token still guards it
    # `!ddpkit` and Jupyter's terminals should find this environment even if it was never activated.
    os.environ["PATH"] = os.pathsep.join(
        [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
    )
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *defaults, *options])
