import re
from pathlib import Path


def test_the_demo_shows_good_private_results_and_saves_its_pictures(cli):
    out = cli("demo --out pictures").out
    svd, completion, clustering = (
        [float(figure) for figure in re.findall(r"  ([\d.]+)%?$", part, re.MULTILINE)]
        for part in re.split(r"^\d\. ", out, flags=re.MULTILINE)[1:]
    )
    # The noise is fresh, so each bound is far from what is usual.
    assert min(svd[1:]) > 88
    user_mean, private, exact = completion
    assert exact < private < user_mean - 0.1
    assert min(clustering) > 90
    assert out.count("Differentially private with") == 3
    assert len(list(Path("pictures").glob("*.png"))) == 4
