import pathlib

from qjax.files import WRITABLE, format_module, support
from qjax.integer import ops

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "supported-ops.md"


def test_the_page_is_current():
    command = "python -m qjax.files.support > docs/supported-ops.md"
    assert PAGE.read_text("utf-8") == support.markdown(), f"Run `{command}`."


def test_the_table_follows_the_code(monkeypatch):
    first, second = (format_module(suffix).SUPPORT for suffix in WRITABLE[:2])
    monkeypatch.setitem(first, ops.Add, "a new limit")
    monkeypatch.delitem(second, ops.Add)
    page = support.markdown()
    assert "| `add` | yes (1) | no |" in page
    assert "\n1. A new limit.\n" in page
