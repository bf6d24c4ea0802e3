"""``npm-toolkit inspect``."""

from dataclasses import asdict

from npm_toolkit.cli import options
from npm_toolkit.cli.models import describe, print_model
from npm_toolkit.cli.outputs import as_json, check_outputs


def inspect(model_file: options.ModelFile, json: options.Json = False, plot: options.Plot = None) -> None:
    """Describe a saved model and its privacy guarantee."""
    import npm_toolkit as nt

    check_outputs([model_file], plot=plot)
    model = nt.load_model(model_file)
    if json:
        print(as_json({**describe(model), "trace": [asdict(record) for record in model.trace]}))
    else:
        print_model(model)
    if plot:
        nt.plots.save(nt.plots.trace(model.trace), plot)
