"""`labkit lab`: a folder of notebooks that the user may edit, and JupyterLab on it."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any, NoReturn

from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager

from ..errors import LabkitError
from ..files import bundled


class KernelsInShellFolder(AsyncMappingKernelManager):
    """Starts kernels as `labkit run` does: in the folder where the command was typed, not in the notebook's."""

    async def start_kernel(self, *, path: str | None = None, **options: Any) -> str:  # type: ignore[override]
        environment = dict(options.pop("env", None) or os.environ)
        beside = self.cwd_for_path(path or "")  # so that a notebook still imports the modules beside it
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), beside]))
        return await super().start_kernel(env=environment, **options)  # without a path, the server's own folder


def prepare_folder(folder: Path) -> Path:
    """Copies the notebooks that the folder lacks, and touches nothing that is there."""
    originals = bundled("notebooks")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for original in originals.iterdir():
            if original.is_file() and not os.path.lexists(folder / original.name):
                shutil.copyfile(original, folder / original.name)  # not its mode: an installation may be read-only
    except FileExistsError as error:
        raise LabkitError(f"{folder} is a file, expected a folder for the notebooks") from error
    except OSError as error:
        raise LabkitError(f"cannot copy the notebooks to {folder}: {error.strerror}") from error
    return folder.resolve()


def open_lab(folder: Path, options: list[str]) -> NoReturn:
    """JupyterLab replaces this process, so that Ctrl-C and the exit code are its own."""
    environment = {
        **os.environ,
        # As if this environment were activated: its programs and its "python3" kernel come first.
        "PATH": _prepend(sysconfig.get_path("scripts"), "PATH"),
        "JUPYTER_PATH": _prepend(os.path.join(sys.prefix, "share", "jupyter"), "JUPYTER_PATH"),
        # Opens the start page, rendered. Saves widgets too, or a reopened notebook would say "model not found".
        "JUPYTER_CONFIG_PATH": _prepend(str(Path(__file__).with_name("jupyter")), "JUPYTER_CONFIG_PATH"),
    }
    defaults = [
        f"--ServerApp.root_dir={folder}",
        f"--ServerApp.kernel_manager_class={__name__}.{KernelsInShellFolder.__name__}",
        "--allow-root",  # GPU containers run as root
    ]
    os.execve(sys.executable, [sys.executable, "-m", "jupyterlab", *defaults, *options], environment)


def _prepend(folder: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))
