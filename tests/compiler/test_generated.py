"""generated/ and the support table show what the compiler does today."""

import difflib

import pytest

from tests.support import gallery, support_page


def test_golden_files(tmp_path):
    gallery.write(tmp_path)
    folders = (gallery.FOLDER, tmp_path)
    diff = []
    for name in sorted({path.relative_to(f) for f in folders for path in f.glob("*/*")}):
        old, new = ((f / name).read_text() if (f / name).exists() else "" for f in folders)
        diff += difflib.unified_diff(
            old.splitlines(), new.splitlines(), str(name), "emitted", lineterm=""
        )
    if diff:
        pytest.fail(
            "\n".join([*diff, "", "If this is meant, run `make generated`."]), pytrace=False
        )


def test_the_support_page():
    assert support_page.PATH.read_text("utf-8") == support_page.page(), "run `make generated`"
