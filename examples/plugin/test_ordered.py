import pytest

from abreast.testing import CASES, check_conformance


@pytest.mark.parametrize("case", CASES)
def test_conformance(case):
    check_conformance("ordered", case, ranks=2)
