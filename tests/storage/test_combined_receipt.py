import json
import math
import pickle
from itertools import product

import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy.stats import norm

import npm_toolkit as nt
from npm_toolkit.privacy.accounting import gaussian_mu
from npm_toolkit.storage.public_receipt import Receipt, combined_receipt


def receipt(epsilon=1.0, delta=1e-6, unit=None, seeded=False, **fields):
    return Receipt(unit or nt.Row(1), epsilon, delta, seeded, (), **fields)


def same(*parts):
    return combined_receipt(parts, same_people=True)


def apart(*parts):
    return combined_receipt(parts, same_people=False)


def test_different_people_get_the_weakest_guarantee_and_the_assumption():
    joint = apart(receipt(1, 1e-5), receipt(2, 1e-7, nt.Row(3)), receipt(0.5, 0))
    assert (joint.epsilon, joint.delta, joint.seeded) == (2, 1e-5, False)
    assert "nobody is in two" in str(joint)
    assert "3. ε = 0.5, δ = 0" in str(joint)


def test_the_same_people_compose_as_dp_accounting_says():
    joint = same(receipt(1, 1e-6, selection_delta=5e-7), receipt(2, 1e-7), receipt(0.5, 0))
    oracle = PLDAccountant()
    for mu in (gaussian_mu(1, 5e-7), gaussian_mu(2, 1e-7)):
        oracle.compose(GaussianDpEvent(1 / mu))
    assert joint.delta == pytest.approx(1e-6)
    assert joint.epsilon == pytest.approx(0.5 + oracle.get_epsilon(5e-7), abs=1e-3)


def test_selection_deltas_and_pure_epsilons_add():
    selecting = receipt(selection_delta=5e-7)
    assert same(selecting, selecting, selecting).delta == pytest.approx(2e-6)
    assert same(receipt(1, 0), receipt(2, 0)).headline == receipt(3, 0).headline


def test_combinations_nest():
    a = receipt(1, selection_delta=5e-7)
    b = receipt(2)
    pure = receipt(0.5, 0)
    assert same(same(a, pure), b).epsilon == pytest.approx(same(a, pure, b).epsilon)
    assert same(same(a, a), b).delta == pytest.approx(same(a, a, b).delta)
    assert apart(same(b, b), a).epsilon == same(b, b).epsilon
    assert same(apart(receipt(1), b), b).epsilon == pytest.approx(same(b, b).epsilon)
    for site in (b, receipt(1.9, 0)):
        assert same(apart(b, receipt(1.9, 0)), b).epsilon >= same(site, b).epsilon


def test_a_nested_receipt_keeps_its_seed_and_survives_storage():
    joint = same(apart(receipt(seeded=True), receipt()), receipt(0.5, 0))
    assert joint.seeded
    assert "nobody is in two" in str(joint)
    assert Receipt.from_dict(json.loads(json.dumps(joint.to_dict()))) == joint
    assert pickle.loads(pickle.dumps(joint)) == joint


@pytest.mark.parametrize("joins", [[same], [apart], [same, apart]])
def test_a_running_total_is_flat(joins):
    total = receipt(notes=("A note.",))
    for step in range(400):
        total = joins[step % len(joins)](total, receipt(notes=("A note.",)))
    assert len(total.parts) == 401
    assert not any(part.parts for part in total.parts)
    assert len(str(total).splitlines()) < 410 + 200 * (len(joins) - 1)
    assert str(total).count("A note.") == 1
    assert pickle.loads(pickle.dumps(total)) == total
    if len(joins) == 1:
        at_once = joins[0](*total.parts)
        assert (total.epsilon, total.apart) == (pytest.approx(at_once.epsilon), at_once.apart)


def test_a_flat_receipt_says_which_releases_share_nobody():
    a = receipt()
    joint = apart(same(a, apart(a, a)), apart(a, same(a, a)))
    assert joint.apart == ((1, 2, 3), (0, 3, 4, 6))
    assert "two of these: 2; 3." in str(joint)
    assert "two of these: 1 to 3; 4; 5 to 6." in str(joint)
    assert "assumes" not in str(same(a, same(a, a)))


def test_a_stored_nested_receipt_opens_flat_with_the_same_guarantee():
    def stored(joint, *parts):
        data = joint.to_dict() | {"cost": None, "parts": list(parts)}
        del data["apart"]
        return data

    a, b, c = receipt(1), receipt(2), receipt(1.5)
    joint = same(apart(a, b), c)
    opened = Receipt.from_dict(stored(joint, stored(apart(a, b), a.to_dict(), b.to_dict()), c.to_dict()))
    assert opened == joint
    assert opened.mu == pytest.approx(math.hypot(b.mu, c.mu))


@pytest.mark.parametrize("other", [{"grouped": True}, {"unit": nt.Edge()}, {"unit": nt.Entry(1)}])
@pytest.mark.parametrize("join", [same, apart])
def test_different_units_are_refused(join, other):
    with pytest.raises(ValueError, match="different privacy units"):
        join(receipt(), receipt(**other))


def test_only_different_people_may_have_different_columns():
    parts = [receipt(grouped=True, protected_column=name) for name in ("patient", "household")]
    assert apart(*parts).protected_column is None
    with pytest.raises(ValueError, match="different columns"):
        same(*parts)


def test_nesting_does_not_hide_a_column():
    patient, ward, first, third, unnamed = (
        receipt(grouped=True, protected_column=name)
        for name in ("patient", "ward", "column 1", "column 3", None)
    )
    for join in (same, apart):
        with pytest.raises(ValueError, match="different columns"):
            same(join(patient, unnamed), ward)
    assert same(apart(patient, ward), ward).epsilon == same(first, third).epsilon


def test_a_guarantee_is_never_printed_as_less_than_it_is():
    assert "1.00001" in receipt(1.000004).headline
    assert "1.00001" in str(receipt(1.000004))


def exact_delta(epsilon, parts):
    """Compose the worst case of each part: randomized response if it is pure, and otherwise a Gaussian."""
    pure = [part.epsilon for part in parts if not part.delta]
    mu = math.hypot(*(gaussian_mu(part.epsilon, part.delta) for part in parts if part.delta))
    total = 0
    for losses in product(*((each, -each) for each in pure)):
        left = epsilon - sum(losses)
        if mu:
            delta = norm.cdf(mu / 2 - left / mu) - math.exp(left) * norm.cdf(-mu / 2 - left / mu)
        else:
            delta = max(-math.expm1(left), 0)
        total += delta / math.prod(1 + math.exp(-loss) for loss in losses)
    return total


def test_each_order_of_nesting_covers_a_person_at_any_site():
    kinds = [receipt(1, 1e-3), receipt(1.5, 1e-9), receipt(0.2, 0), receipt(2, 0)]
    for a, b, c in product(kinds, repeat=3):
        for joint, people in (
            (same(apart(a, b), c), [(a, c), (b, c)]),
            (apart(same(a, b), c), [(a, b), (c,)]),
            (same(apart(same(a, b), c), a), [(a, b, a), (c, a)]),
        ):
            for parts in people:
                assert exact_delta(joint.epsilon, parts) <= joint.delta * (1 + 1e-9) + 1e-15
