from pathlib import Path

import pytest

import npm_toolkit as nt

PLAN = "plan --rows 5000 --columns 30 -k 3"


def test_json_agrees_with_the_library(cli):
    flags = "--pca --bounded --light-tails"
    found = cli(f"{PLAN} --variance-shares .2,.1,.05 --epsilon 2,0.5 --epsilon 1 {flags} --json").json()
    shares = [0.2, 0.1, 0.05]
    options = {"variance_shares": shares, "pca": True, "bounded": True, "heavy_tails": False}
    expected = nt.forecast(5000, 30, 3, epsilon=[0.5, 1, 2], delta=1e-6, **options)
    assert found["captured_variance"] == expected.captured_variance.tolist()
    assert found["rows_for_target"][1] == expected.rows_for(0.95, 1)
    assert 1 <= found["epsilon_for_target"] / expected.epsilon_for(0.95) < 1.01


def test_states_its_guesses_and_draws_a_plot(cli):
    outcome = cli(f"{PLAN} --plot plan.svg")
    assert "3 guessed" in outcome.out
    assert "0.95 needs ε" in outcome.out
    assert "Warning" not in outcome.err
    assert "<svg" in Path("plan.svg").read_text()


def test_default_delta_is_small_beside_the_rows(cli):
    assert cli("plan --rows 1000000000 --columns 30 -k 3 --json").json()["delta"] == 1e-10


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--epsilon one", "--epsilon"), ("--variance-shares 30,20", "30%"), ("--target 95", "below 1")],
)
def test_names_a_bad_flag(cli, flags, message):
    assert message in cli(f"{PLAN} {flags}", fails=True).err
