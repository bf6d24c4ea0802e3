"""Write the page of a private result."""

import warnings
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from rich.cells import cell_len

from npm_toolkit import __version__
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.reporting.exhibits import number
from npm_toolkit.reporting.sections import described
from npm_toolkit.storage.atomic import atomic_path
from npm_toolkit.storage.public_receipt import combined_receipt
from npm_toolkit.types import PathLike


def report(result: Any, path: PathLike) -> None:
    """Write one HTML page that shows a private result, how far to trust it, and its guarantee.

    The page holds released values only, so it spends no budget and may be published with the result. Users
    that were folded into a model are left out. It has no scripts, and loads nothing from elsewhere.

    Parameters
    ----------
    result : a private result
        A fitted `PrivatePCA` or `PrivateCovariance`, a `Regression`, or what `private_svd`,
        `private_cluster`, `private_complete` or `private_recommender` returned, or `load` read.
    path : str or path
        A failure leaves an existing file whole.
    """
    page = rendered(result)
    with atomic_path(path) as scratch:
        scratch.write_bytes(page)


def rendered(*results: Any) -> bytes:
    """Return the page of a result, or of several runs on the same people."""
    # The page shows the components that are mostly noise on purpose, and marks them.
    with warnings.catch_warnings(action="ignore", category=MostlyNoiseWarning):
        titles, receipts, runs = zip(*map(described, results), strict=True)
    sections = [
        section._replace(title=f"{section.title} at ε = {own.epsilon:g}") if len(runs) > 1 else section
        for own, run in zip(receipts, runs, strict=True)
        for section in run
    ]
    receipt = combined_receipt(receipts, same_people=True)
    text = _template().render(title=titles[0], receipt=receipt, sections=sections, version=__version__)
    return text.encode(errors="backslashreplace")


@cache
def _template() -> Template:
    loader = PackageLoader("npm_toolkit.reporting", ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "width": cell_len}
    return environment.get_template("page.html.jinja")
