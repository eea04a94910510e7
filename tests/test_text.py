import pytest

from paceline.text import format_speed


@pytest.mark.parametrize(
    ("speed", "text"), [(0, "0"), (0.034, "0.034"), (2.46, "2.5"), (9.99, "10"), (1234.4, "1,234")]
)
def test_a_low_speed_keeps_two_digits(speed, text):
    assert format_speed(speed) == f"{text} samples/s"
