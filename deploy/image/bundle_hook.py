"""Makes the folder that gives any training image the hook, once it is on PYTHONPATH."""

import sys
from pathlib import Path

from stallwatch import bundle

bundle.copy_to(Path(sys.argv[1]))
