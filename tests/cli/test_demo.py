import re
from pathlib import Path


def test_the_demo_shows_good_private_results_and_saves_its_pictures(cli):
    out = cli("demo --out pictures", draws=True).out
    table, clicks, clustering, graph, svd, completion = (
        [float(figure) for figure in re.findall(r"  ([\d.]+)%?$", part, re.MULTILINE)]
        for part in re.split(r"^\d\. ", out, flags=re.MULTILINE)[1:]
    )
    # The noise is fresh, so each bound is far from what is usual.
    for private, exact in (table, clustering, graph):
        assert min(private, exact) > 90
    popular, private, exact = clicks
    assert min(private, exact) > 1.5 * popular
    assert min(svd[1:]) > 88
    user_mean, private, exact = completion
    assert exact < private < user_mean - 0.1
    assert out.count("Differentially private with") == 6
    assert len(list(Path("pictures").glob("*.png"))) == 5
