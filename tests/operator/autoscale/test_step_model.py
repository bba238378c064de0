import pytest

from pd_admin.load import StepTime
from pd_operator.autoscale.step_model import StepModel, fit

TRUE = StepModel(0.008, 0.0002, 6e-8)


def timed(tokens, context, seconds=None, steps=32, prompts=False):
    attended = tokens * context
    seconds = seconds or TRUE.seconds(tokens, attended)
    return StepTime(prompts=prompts, steps=steps, tokens=tokens, attended=attended, seconds=seconds)


def test_small_steps_predict_a_large_one_even_if_one_of_them_stalled():
    steps = [timed(tokens, context) for tokens in (1, 4, 16) for context in (500, 4000)]
    model = fit([*steps, timed(2, 100, seconds=5, steps=1)])
    assert model.seconds(200, 400_000) == pytest.approx(TRUE.seconds(200, 400_000), rel=0.05)


def test_noise_never_makes_a_larger_step_quicker():
    model = fit([timed(1, 100, 0.011), timed(2, 100, 0.010), timed(4, 100, 0.009)])
    assert model.seconds(256, 10**6) >= model.seconds(1, 100) > 0


def test_prompts_of_one_size_are_taken_to_cost_by_the_token():
    model = fit([timed(1000, 500, 0.1, prompts=True)])
    assert model.seconds(2000, 2 * 10**6) == pytest.approx(0.2)


def test_there_is_no_model_without_a_timed_step():
    assert fit([StepTime(prompts=False, steps=1, tokens=1, attended=1, seconds=0)]) is None
