"""NIST's certified regressions."""

import pytest

from benchmarks import nist
from ipmfilter import kalman
from tests.support import by_fit, by_update, reference_data


@pytest.mark.parametrize("drive", [by_fit, by_update])
def test_five_digits_on_every_linear_set(float64, drive):
    cases = [nist.read(path) for path in sorted(reference_data("nist/linear").glob("*.dat"))]
    digits = {c.name: nist.digits(drive(kalman(), c.x, c.y)[0], c.values) for c in cases}
    assert len(digits) == 11 and min(digits.values()) >= 5, digits


def test_nonlinear_sets_from_both_starts(float64):
    cases = [nist.read(path) for path in sorted(reference_data("nist/nonlinear").glob("*.dat"))]
    for start, needed in (1, 23), (2, 26):
        digits = {case.name: nist.nonlinear_digits(case, start) for case in cases}
        assert sum(mean >= 4 and std >= 2 for mean, std in digits.values()) >= needed, digits
