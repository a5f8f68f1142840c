import shutil
import subprocess

import pytest

from tests.builders import ROOT


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"needs {name}: run make cluster-tools")
    return subprocess.run([name, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
