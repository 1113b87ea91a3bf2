"""The paper's four simulators, one to a file. Each is an `envs.Env`, and imports its packages only when it is used."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Sequence

from pipeline.errors import UserError


def probe(code: str, **environment: str) -> str:
    """Run `code`, which draws a test frame. Returns its last line of complaint, or nothing if it worked.

    It gets a process of its own, since a bad driver can crash rather than raise, and since a process cannot change
    its graphics backend after the first import.
    """
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return "" if done.returncode == 0 else done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"


def installed(packages: Sequence[str], remedy: str) -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in packages}
    except importlib.metadata.PackageNotFoundError as error:
        raise UserError(f"{error.name} is not installed. {remedy}") from None


def check_vulkan(code: str) -> str:
    """Insist that SAPIEN can draw. Returns the name of the driver's file, if the user chose one."""
    if failure := probe(code):
        raise UserError(
            f"SAPIEN cannot render here ({failure}). Without a GPU it needs Mesa 24.3 or later: run "
            "`micromamba create -y -p ./mesa -c conda-forge mesa-lavapipe`, and then "
            "`export VK_ICD_FILENAMES=$PWD/mesa/share/vulkan/icd.d/lvp_icd.x86_64.json`."
        )
    return os.path.basename(os.environ.get("VK_ICD_FILENAMES", "the system's Vulkan driver"))
