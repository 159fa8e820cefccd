import pytest
from soak import soak


@pytest.mark.extended
def test_a_short_soak():
    assert len(soak(12, seed=1)) >= 4
