"""The README's example runs as it is pasted, and prints what the README shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def first_block(language):
    """Return the text of the README's first fenced block in this language."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(rf"^```{language}\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL).group(1)


def test_the_example_prints_what_the_readme_shows(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(first_block("python"), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "UserWarning: moe-compiler" not in done.stderr, done.stderr[-3000:]
    assert done.stdout == first_block("text")
