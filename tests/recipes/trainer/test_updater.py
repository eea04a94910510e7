import pytest

from paceline.recipes.trainer.updaters import EarlyUpdateTrial


class Clock:
    def __init__(self, seconds):
        self.seconds = seconds

    def has_passed(self):
        return True

    def seconds_since(self, earlier):
        return self.seconds - earlier.seconds


@pytest.mark.parametrize("early_step_seconds", [0.9, 1.1])
def test_updates_stay_in_backward_only_where_that_measured_faster(early_step_seconds):
    trial, now, choices = EarlyUpdateTrial(), 0.0, []
    for step in range(40):
        choices.append(trial.updates_early(Clock(now)))
        now += (early_step_seconds if choices[-1] else 1.0) + (50 if step in (0, 7, 10) else 0)
    assert choices[:9] == [False] * 5 + [True, False] * 2
    assert set(choices[22:]) == {early_step_seconds < 1}
