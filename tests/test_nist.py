"""NIST's certified regressions."""

import numpy as np
import pytest

from benchmarks import nist
from ipmfilter import kalman
from tests.support import by_fit, by_update, reference_data

pytestmark = pytest.mark.optimised


def test_linear_sets_are_within_a_digit_of_batch_qr(float64):
    cases = [nist.read(path) for path in sorted(reference_data("nist/linear").glob("*.dat"))]
    assert len(cases) == 11
    for case in cases:
        digits = lambda drive, c=case: nist.digits(drive(kalman(), c.x, c.y)[0], c.values)
        # Filip's design, rounded to float64, allows 7.6 digits. QR gets more only by luck.
        bound = min(nist.qr_digits(case), 7.6 if case.name == "Filip" else np.inf) - 1
        assert digits(by_fit) >= bound and digits(by_update) >= min(bound, 10), case.name


def test_every_nonlinear_set_is_solved_from_both_starts(float64):
    cases = [nist.read(path) for path in sorted(reference_data("nist/nonlinear").glob("*.dat"))]
    digits = {(c.name, start): nist.nonlinear_digits(c, start) for c in cases for start in (1, 2)}
    assert len(digits) == 54 and all(mean >= 6 and std >= 2 for mean, std in digits.values()), (
        digits
    )
