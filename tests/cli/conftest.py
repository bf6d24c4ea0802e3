import io
import json
from dataclasses import dataclass

import pandas as pd
import pytest

from npm_toolkit import plots
from npm_toolkit.cli import main


@dataclass
class Outcome:
    out: str
    err: str

    def table(self):
        return pd.read_csv(io.StringIO(self.out), dtype={"user": str, "item": str, "id": str})

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder. A failure must be one line, with nothing on stdout.

    Drawing is slow, so pictures are empty files unless the line has --plot, or `draws` is set.
    """
    monkeypatch.chdir(tmp_path)

    def run(line, *, fails=False, draws=False):
        with pytest.raises(SystemExit) as stop, monkeypatch.context() as patch:
            if not draws and "--plot" not in line:
                patch.setattr(plots, "save", lambda _, path: path.touch())
                for name in "scree", "loadings":
                    patch.setattr(plots, name, lambda *_, **__: None)
            main(line.split())
        outcome = Outcome(*capsys.readouterr())
        assert bool(stop.value.code) == fails, outcome.err
        if fails:
            assert outcome.err.splitlines()[-1].startswith("Error: ")
            assert not outcome.out
        return outcome

    return run
