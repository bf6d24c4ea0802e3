"""The sampler against an oracle on the same bits.

The sampler's slow path compares U with mpmath's erfc and exp. The oracle shares none of that: it solves for
the noise itself, in the standard library's decimal arithmetic.
"""

import io
import math
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal, getcontext, localcontext
from fractions import Fraction
from functools import cache

import mpmath
import numpy as np
import pytest
import torch
from scipy.special import ndtri_exp

from npm_toolkit.privacy import exact
from npm_toolkit.privacy.noise import Sampler, grid_step

BITS = 63 + 5 * 64
mechanisms = pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])


@pytest.fixture(autouse=True)
def digits():
    with localcontext(prec=150):
        yield


@pytest.fixture
def slow_calls(monkeypatch):
    calls, invert = [], exact.invert
    monkeypatch.setattr(exact, "invert", lambda *args, **kw: calls.append(1) or invert(*args, **kw))
    return calls


@cache
def root_half_pi():
    a, b, t = Decimal(1), Decimal("0.5").sqrt(), Decimal("0.25")
    for i in range(9):
        a, b, t = (a + b) / 2, (a * b).sqrt(), t - 2**i * ((a - b) / 2) ** 2
    return ((a + b) ** 2 / (8 * t)).sqrt()


def density(m):
    return (-m * m / 2).exp() / root_half_pi()


def tail(mechanism, m):
    if mechanism == "laplace":
        return (-m).exp()
    total, term, n, square = Decimal(0), m, 1, m * m
    while total + term != total:
        total, n = total + term, n + 2
        term *= square / n
    return 1 - density(m) * total


def magnitude(mechanism, u):
    if mechanism == "laplace":
        return -u.ln()
    m = Decimal(-ndtri_exp(math.log(u / 2)))
    for _ in range(3):  # Newton's method: from 15 digits to over 100.
        m += (tail(mechanism, m) - u) / density(m)
    return m


def oracle(value, mechanism, scale, sign, prefix):
    step = Fraction(grid_step(scale))
    noise = sign * Fraction(scale) * Fraction(magnitude(mechanism, Decimal(prefix) / 2**BITS))
    return float(round((Fraction(value) + noise) / step) * step)


def sample(value, mechanism, scale, sign, prefix):
    """Run `Sampler.add` with U = prefix / 2^BITS."""
    first, *later = (prefix >> shift & 2**64 - 1 for shift in range(BITS - 63, -1, -64))
    noise = Sampler()
    noise._bytes = io.BytesIO((first << 1 | (sign > 0)).to_bytes(8, "little")).read
    words = iter(later)
    noise._more_bytes = lambda count: next(words).to_bytes(count, "little")
    return noise.add(torch.tensor(value, dtype=torch.float64), mechanism, scale).item()


def random_bits(rng, zeros=0):
    return int(rng.choice([-1, 1])), int.from_bytes(rng.bytes(48)) % 2 ** (BITS - zeros)


def boundary(value, mechanism, scale, sign, near):
    """Return the prefix at which the result changes, for noise of about `near` scales."""
    step, value = Fraction(grid_step(scale)), Fraction(value)
    edge = (round((value + sign * Fraction(near) * Fraction(scale)) / step) + Fraction(sign, 2)) * step
    m = abs(edge - value) / Fraction(scale)
    return int(tail(mechanism, Decimal(m.numerator) / m.denominator) * 2**BITS)


@mechanisms
@pytest.mark.parametrize("forced", [False, True])
def test_each_path_agrees_with_the_oracle(mechanism, forced, slow_calls, monkeypatch):
    if forced:
        monkeypatch.setattr(exact, "LIBRARY_ERROR", 1.0)
    rng = np.random.default_rng(0)
    for _ in range(100):
        scale = 10 ** rng.uniform(-9, 9)
        case = (scale * rng.normal() * 10 ** rng.uniform(-9, 12), mechanism, scale, *random_bits(rng))
        assert sample(*case) == oracle(*case)
    assert len(slow_calls) == 100 * forced


@mechanisms
@pytest.mark.parametrize("near", [0, 0.3, 2, 7, 12])
def test_bits_on_either_side_of_a_rounding_boundary(mechanism, near):
    for value, sign in [(1 / 3, 1), (-1e6 / 7, -1)]:
        edge = boundary(value, mechanism, 1.9, sign, near)
        middle = sum(oracle(value, mechanism, 1.9, sign, edge + side * (edge >> 160)) for side in (-1, 1)) / 2
        for closeness in [30, *range(40, 60), 62, 63, 64, 100, 150]:
            for side in (-1, 1):
                found = sample(value, mechanism, 1.9, sign, edge + side * (edge >> closeness))
                assert found == middle - side * sign * grid_step(1.9) / 2


@mechanisms
@pytest.mark.parametrize("direction", [-1, 1])
def test_a_library_that_is_as_wrong_as_allowed_changes_nothing(mechanism, direction, monkeypatch):
    law = exact.LAWS[mechanism]

    def worst(u):
        if (
            u.size > 1
        ):  # The table's knots are too many for the oracle. Ends and middles err in opposite ways.
            near = law.magnitude(u)
            return near + direction * (-1) ** np.arange(u.size) * (1 + near) * exact.LIBRARY_ERROR
        true = magnitude(mechanism, Decimal(u.item()))
        return np.array([float(true + direction * (1 + true) * Decimal(exact.LIBRARY_ERROR))])

    monkeypatch.setitem(exact.LAWS, mechanism, exact.Law(law.tail, worst))
    for near in (0.01, 1, 4, 6):
        edge = boundary(0.1, mechanism, 1.9, 1, near)
        case = (0.1, mechanism, 1.9, 1, edge + direction * (edge >> 70))
        assert sample(*case) == oracle(*case)


@mechanisms
@pytest.mark.parametrize("zeros", [20, 30, 36, 40, 50, 62, 63, 130, 200])
def test_far_tails(mechanism, zeros):
    rng = np.random.default_rng(zeros)
    for _ in range(2):
        case = (0.7, mechanism, 3.0, *random_bits(rng, zeros))
        assert sample(*case) == oracle(*case)


def test_unseeded_tails_go_on_while_the_system_gives_zeros(monkeypatch):
    words = iter([bytes(8)] * 20 + [b"\x80" * 8] * 3)
    monkeypatch.setattr(ssl, "RAND_bytes", lambda count: next(words))
    assert -43 < Sampler().add(torch.zeros(1, dtype=torch.float64), "gaussian", 1.0) < -41


@mechanisms
@pytest.mark.parametrize("forced", [False, True])
def test_huge_tiny_and_subnormal_values(mechanism, forced, monkeypatch):
    if forced:
        monkeypatch.setattr(exact, "LIBRARY_ERROR", 1.0)
    rng = np.random.default_rng(1)
    cases = [(value, 1.0) for value in (5e-324, 2**-25, 2**28 - 2**-25, 2.0**29, 1e10 / 3, 1e15, 1e300)]
    cases += [(5e-324, 1e300), (1e-310, 1e-312), (15e-324, 2.0**-1050), (sys.float_info.max, 1e10)]
    for value, scale in cases:
        for signed in (value, -value):
            case = (signed, mechanism, scale, *random_bits(rng))
            assert sample(*case) == oracle(*case)


def test_a_value_whose_quotient_underflows_still_counts():
    scale, value = 2.0**24 * 4, 5e-324
    assert value / grid_step(scale) == 0
    with localcontext(prec=400):
        # Noise of half a step, less 10⁻³³⁰ or so: only the value can carry it over the boundary.
        prefix = int((-(Decimal(2) ** -25)).exp() * 2**1215) + 2**90

    def draw(value):
        words = iter(prefix >> shift & 2**64 - 1 for shift in range(1215 - 63, -1, -64))
        first = np.array([next(words) << 1 | 1], dtype=np.uint64)
        law = exact.LAWS["laplace"]
        return exact.add_rounded(
            np.array([value]), law, scale, 4.0, first, lambda count: next(words).to_bytes(count, "little")
        )

    assert (draw(0.0), draw(value)) == (0, 4)


@pytest.mark.parametrize("value", [-1e-20, -0.0, 0.0, 1e-20])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_zero_result_has_no_sign(value, sign):
    assert str(sample(value, "gaussian", 1.0, sign, 2**BITS - 1)) == "0.0"


@mechanisms
def test_the_library_functions_are_well_within_the_stated_error(mechanism):
    rng = np.random.default_rng(2)
    # ndtri changes its formula where u / 2 is e⁻² and e⁻³².
    seams = np.outer(2 * np.exp([-2, -32]), 1 + 2.0**-52 * np.arange(-20, 20)).ravel()
    near_one = 1 - 2 ** -rng.uniform(1, 53, 300)
    points = np.r_[rng.random(1500), 2 ** -rng.uniform(0, 64, 1500), near_one, seams, 2.0**-64, 1.0]
    found = exact.LAWS[mechanism].magnitude(points)
    root_half_pi()  # It is cached, so it gets all its digits first.
    getcontext().prec = 45
    for u, m in zip(map(Decimal, points), map(Decimal, found), strict=True):
        error = m + u.ln() if mechanism == "laplace" else (tail(mechanism, m) - u) / density(m)
        assert abs(error) / (1 + m) < exact.LIBRARY_ERROR / 8


@mechanisms
def test_the_table_is_within_its_bound_of_the_oracle(mechanism):
    rng = np.random.default_rng(5)
    pieces = [1, 2, 3, 2**15, 2**16 - 1, *(2 ** rng.uniform(0, 16, 25)).astype(int).tolist()]
    # A line is farthest from the curve at the ends of its piece.
    words = [piece << 48 | place for piece in pieces for place in (0, 1, 2**47, 2**48 - 2, 2**48 - 1)]
    found, errors = exact.LAWS[mechanism].from_table(np.array(words, np.uint64))
    root_half_pi()
    getcontext().prec = 45
    for word, m, error in zip(words, found, errors, strict=True):
        for end in (word >> 1, (word >> 1) + 1):
            assert abs(magnitude(mechanism, Decimal(end) / 2**63) - Decimal(m)) < error


@mechanisms
def test_every_piece_of_the_table_is_within_its_bound_of_the_library(mechanism):
    places = np.linspace(0, 2**48 - 1, 9).astype(np.uint64)
    words = (np.arange(2**16, dtype=np.uint64)[:, None] << 48 | places).ravel()
    found, errors = exact.LAWS[mechanism].from_table(words)
    assert (abs(found - exact.LAWS[mechanism].from_library(words)[0]) < errors).all()
    assert np.isinf(errors[: len(places)]).all()


@mechanisms
def test_the_table_settles_most_draws_and_changes_none(mechanism, monkeypatch):
    values = torch.from_numpy(np.random.default_rng(6).normal(size=500_000))
    left, from_library = [], exact.Law.from_library
    monkeypatch.setattr(
        exact.Law, "from_library", lambda law, words: left.append(len(words)) or from_library(law, words)
    )
    with_table = Sampler(0).add(values, mechanism, 1.99)
    assert 0 < sum(left) < 0.1 * len(values)
    monkeypatch.setattr(exact.Law, "from_table", from_library)
    assert torch.equal(Sampler(0).add(values, mechanism, 1.99), with_table)


@mechanisms
@pytest.mark.parametrize("bits", [63, 127, 191])
def test_mpmath_is_well_within_the_stated_error(mechanism, bits):
    mp = mpmath.MPContext()
    mp.prec = 2 * bits
    for m in np.random.default_rng(3).uniform(0, 25, 30):
        mantissa, exponent = exact.LAWS[mechanism].tail(mp, mp.mpf(m)).man_exp
        error = int(mantissa) * Decimal(2) ** exponent - tail(mechanism, Decimal(m))
        assert abs(error) < 2.0 ** (8 - mp.prec)


def test_the_slow_path_is_rare(slow_calls):
    Sampler(0).add(torch.zeros(2_000_000, dtype=torch.float64), "laplace", 1.99)
    assert len(slow_calls) < 15


@pytest.mark.parametrize("guess", [-1000, 0, 7, 10**6])
def test_any_law_on_the_integers_can_be_inverted_from_any_guess(guess):
    rng = np.random.default_rng(4)
    for prefix in rng.integers(2**63, size=10).tolist():
        uniform = exact.Uniform(prefix, 63, rng.bytes)
        found = exact.invert(lambda mp, k: mp.mpf(0.875) ** max(k, 0), uniform, guess)
        assert Fraction(7, 8) ** (found + 1) < Fraction(prefix, 2**63) < Fraction(7, 8) ** found


def test_refinement_leaves_two_seeded_runs_aligned():
    zeros = torch.zeros(100, dtype=torch.float64)
    refined, plain = Sampler(0), Sampler(0)
    word = int(Sampler(0)._words(1)[0])
    # This value puts the rounding boundary in the middle of the first word's interval.
    noise = (1 if word & 1 else -1) * magnitude("laplace", Decimal(word | 1) / 2**64) * 2**24
    value = float(Decimal("0.5") - noise % 1) * 2**-24
    refined.add(zeros[:1] + value, "laplace", 1.0)
    plain.add(zeros[:1], "laplace", 1.0)
    assert refined._more_bytes(8) != plain._more_bytes(8)
    assert torch.equal(refined.add(zeros, "laplace", 1.0), plain.add(zeros, "laplace", 1.0))


def test_threads_and_the_global_precision_do_not_matter():
    def draw(closeness):
        return sample(0.0, "gaussian", 1.0, 1, edge + (-1) ** closeness * (edge >> closeness))

    edge = boundary(0.0, "gaussian", 1.0, 1, 1.5)
    expected = list(map(draw, range(50, 250, 5)))
    with mpmath.workprec(10), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(50, 250, 5))) == expected
        assert mpmath.mp.prec == 10
