import subprocess
import sys

import npm_toolkit as nt

SCRIPT = """
import sys
import npm_toolkit.reading.matrices
from npm_toolkit.cli import main

for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert not stop.code, line
    heavy = {"torch", "sklearn", "numba", "matplotlib"} & sys.modules.keys()
    assert not heavy, (line, heavy)
"""


def test_using_a_saved_model_imports_no_heavy_library(tmp_path):
    ratings = nt.datasets.ratings(60, 30, 900, seed=0)
    nt.complete(ratings, rank=2).save(tmp_path / "stars.npz")
    nt.recommender(ratings[:2], rank=2).save(tmp_path / "clicks.npz")
    (tmp_path / "pairs.csv").write_text("user,item\n1,2\n1,4\nnew,3\n")
    uses = "recommend {} --user 1", "predict {} pairs.csv", "similar {} --item 2", "export {}", "inspect {}"
    lines = [use.format(model) for use in uses for model in ("stars.npz", "clicks.npz")]
    lines.append("recommend clicks.npz --history pairs.csv")
    for seed in 1, 2:
        nt.private_recommender(ratings[:2], epsilon=9, delta=1e-6, items=range(30), rank=0, seed=seed).save(
            tmp_path / f"{seed}.npz"
        )
    lines.append("combine 1.npz 2.npz --same-people --model both.npz")
    done = subprocess.run([sys.executable, "-c", SCRIPT, *lines], cwd=tmp_path, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    assert done.stdout.count(b"user,item,rank") == 3
