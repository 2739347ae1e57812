import pytest

from pipelines.policy.query import END_OF_TIME, microseconds

NINE = 1_801_386_000  # 2027-01-31, in UTC


@pytest.mark.parametrize(
    "given",
    [
        *(NINE, f"{NINE}.0", " 1.801386e9 ", "2027-01-31T09:00Z", "2027-01-31t09:00:00.000z"),
        *("2027-01-31 09:00", "20270131T090000Z", "2027-01-31T11:00+02", "2027-01-31T04:00-0500"),
        *("2027-01-31T11:00 02:00", "2027-01-31 11:00:00.0 02"),  # a URL's + arrives as a space
    ],
)
def test_a_time_as_people_write_it(given):
    assert microseconds(given) == NINE * 10**6


def test_a_large_number_is_the_far_future():
    assert microseconds("99999999999") == pytest.approx(99_999_999_999e6)
    assert microseconds("9" * 400) == microseconds("1e30") == END_OF_TIME


@pytest.mark.parametrize("given", ["", "nan", "inf", "monday", "2027-02-30", "31.01.2027"])
def test_what_is_no_time_is_refused(given):
    with pytest.raises(ValueError, match="ISO 8601"):
        microseconds(given)
