"""Writes the JSON files in frozen/ from the released commit: python -m tests.release.freeze"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import released


def write(name, sections):
    facts = {section: sorted(set(found)) for section, found in sections.items()}
    (released.FROZEN / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n")


def write_all(root):
    import stallwatch
    from tests.release import live_surface, surface

    assert Path(stallwatch.__file__).is_relative_to(root)
    for name, collectors in surface.COLLECTORS.items():
        write(name, {collect.__name__: collect(root) for collect in collectors})
    with tempfile.TemporaryDirectory() as folder:
        write("live_surface", live_surface.collect(Path(folder)))


def main():
    with tempfile.TemporaryDirectory() as root:
        released.extract(root)
        env = {**os.environ, **released.variables_for(root)}
        subprocess.run([sys.executable, "-m", "tests.release.freeze", root], cwd=released.ROOT, env=env, check=True)


if __name__ == "__main__":
    write_all(Path(sys.argv[1])) if sys.argv[1:] else main()
