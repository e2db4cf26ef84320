"""Runs a script with a shorter default timeout for every process group: with_timeout.py SECONDS SCRIPT [ARGUMENT]..."""

import runpy
import sys
from datetime import timedelta
from pathlib import Path

from torch import distributed
from torch.distributed import distributed_c10d

timeout = timedelta(seconds=float(sys.argv[1]))
distributed_c10d._get_default_timeout = lambda backend: timeout
distributed.default_pg_timeout = timeout
sys.argv = sys.argv[2:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
