"""What `_compat` may import, and that its page in the manual is complete."""

import re

from support import ROOT

FILES = sorted(path for path in (ROOT / "src/abreast/_compat").glob("*.py") if path.stem != "__init__")


def test_it_imports_only_the_errors_from_the_rest_of_abreast():
    imported = {name for path in FILES for name in re.findall(r"(?:from|import) abreast\.?(\w*)", path.read_text())}
    assert imported <= {"_compat", "errors"}


def test_the_manual_lists_each_file_and_an_existing_test():
    page = (ROOT / "docs/internals/private-apis.md").read_text(encoding="utf-8")
    tests = dict(re.findall(r"^\| `(\w+\.py)` \|.*\| `(\S+)` \|$", page, re.MULTILINE))
    assert tests.keys() == {path.name for path in FILES} - {"versions.py", "views.py"}
    assert [test for test in tests.values() if not (ROOT / "tests" / test).exists()] == []
