"""Finds the real dumps that NVIDIA has published. They are kept beside the checkout, and never in it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def real_dumps(name):
    """The folder of one set. A test that calls this has the marker `real_dumps`."""
    folder = SHARED / "dumps" / name
    if not folder.is_dir():
        pytest.skip(f"needs ../shared/dumps/{name}")
    return folder
