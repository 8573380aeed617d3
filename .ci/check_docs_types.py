"""Type-check the manual's examples as a user's code: one script a page, with mypy's defaults."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def extract_code(markdown: str) -> str:
    """Blank the lines outside Python blocks, so that mypy's line numbers are the page's."""
    parts = re.split(r"^```python.*\n((?s:.*?))^```", markdown, flags=re.MULTILINE)
    return "".join(part if i % 2 else "\n" * (part.count("\n") + 1) for i, part in enumerate(parts))


with tempfile.TemporaryDirectory() as directory:
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        code = extract_code(page.read_text("utf-8"))
        Path(directory, f"{page.stem}_md.py").write_text(code, "utf-8")
    command = [sys.executable, "-m", "mypy", "--config-file=", "."]
    sys.exit(subprocess.run(command, cwd=directory).returncode)
