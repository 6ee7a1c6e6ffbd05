"""Executes the Python snippets of every manual page, and every example script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def filter_by_content(text, paths):
    return [path for path in sorted(paths) if text in path.read_text(encoding="utf-8")]


PAGES = filter_by_content("```python", [ROOT / "README.md", *ROOT.glob("docs/*.md")])
EXAMPLES = filter_by_content('__name__ == "__main__"', ROOT.glob("examples/*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    snippets = SNIPPET.findall(page.read_text(encoding="utf-8"))
    assert snippets
    exec(compile("\n".join(snippets), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.examples
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs(example, tmp_path):
    command = [sys.executable, example, "--short"]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=900).strip()
