"""Seeded property tests that run briefly in `make test`, and at length in `make soak`."""

import functools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def fuzzed(*strategies, quick, soak):
    """Like `given`, for a test whose last parameters are drawn. The numbers count examples."""

    def decorate(test):
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        fixtures = names[: len(names) - len(strategies)]

        def run(request, examples):
            @settings(
                max_examples=examples, derandomize=True, suppress_health_check=list(HealthCheck)
            )
            @given(st.tuples(*strategies))
            def example(drawn):
                test(*values, *drawn)

            values = [request.getfixturevalue(name) for name in fixtures]
            example()

        functools.update_wrapper(run, test, assigned=("__name__", "__doc__", "__module__"))
        del run.__wrapped__  # Otherwise pytest would take the drawn parameters for fixtures.
        long = pytest.param(soak, marks=[pytest.mark.soak, pytest.mark.timeout(1800)], id="soak")
        return pytest.mark.parametrize("examples", [pytest.param(quick, id="quick"), long])(run)

    return decorate


@st.composite
def damaged(draw, valid, splices=()):
    """Valid bytes, with up to four parts cut out, repeated, or replaced by something troublesome."""
    data = draw(valid)
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(data)))
        end = min(len(data), start + draw(st.integers(0, 8)))
        repeated = data[start:end] * 2
        data = (
            data[:start]
            + draw(st.sampled_from([b"", repeated, *splices]) | st.binary(max_size=3))
            + data[end:]
        )
    return data
