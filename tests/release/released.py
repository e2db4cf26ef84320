"""The released version: its code, taken from git, and the files frozen from it.

What is in frozen/ says what users already have. When a test here fails, mend the product and leave those files alone.
"""

import json
import os
import subprocess
from pathlib import Path

COMMIT = "29236ca0c59ed7cbd0db74690b0e1191300db43a"
ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).with_name("frozen")


def is_in_clone():
    try:
        return not subprocess.run(["git", "-C", ROOT, "cat-file", "-e", COMMIT], capture_output=True).returncode
    except OSError:
        return False


def extract(folder, *paths):
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, *paths], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def variables_for(folder):
    """Those that make a process import the code extracted there, whatever is installed."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(folder, "daemon")), os.environ.get("PYTHONPATH")]))}


def frozen(name):
    return json.loads((FROZEN / f"{name}.json").read_text())
