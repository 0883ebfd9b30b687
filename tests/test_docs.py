import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
NEEDS_PYTORCH = "models.md", "steering.md"


@each_page
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / link).exists(), link


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name in NEEDS_PYTORCH:
        pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
