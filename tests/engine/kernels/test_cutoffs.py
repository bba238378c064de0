"""Without Triton, a GPU sorts and a CPU selects. Both must keep what the definition keeps."""

import pytest

from pd_engine.kernels.portable_sampling import by_selection, by_sorting
from tests.support.cutoff_cases import check_cutoffs


@pytest.mark.parametrize("cutoffs", [by_selection, by_sorting])
@pytest.mark.parametrize("size", [1, 2, 50, 3000])
def test_the_tokens_kept_are_those_of_the_definition(cutoffs, size):
    check_cutoffs(cutoffs, size, count=200)
