"""Which flags go together. The rules hold for every command that reads data."""

import typer

# A flag, and those of which it needs one. A command that has none of those is exempt.
_NEEDS = (
    ("--epsilon", "--delta"),
    ("--scheduler", "--epsilon"),
    ("--note", "--ledger"),
    ("--symmetric", "--max-change --nodes"),
    ("--spectral", "--max-change"),
    ("--subspace-dim", "--max-norm"),
    ("--profile", "--max-norm --schema"),
    ("--columns", "--nodes"),
    ("--min-rating", "--implicit"),
    ("--time", "--repeats"),
    ("--time", "--history"),
    ("--time-format", "--time"),
    ("--now", "--time"),
    ("--half-life", "--time"),
)
# A flag, and those that it rules out.
_EXCLUDES = {
    "--schema": "--max-norm --max-change --bounds --projection --key --id-column --skip-columns",
    "--nodes": "--schema --max-norm --max-change --person-column --components --projection --public",
    "--max-norm": "--bounds --log",
    "--max-change": "--person-column --public",
    "--spectral": "--symmetric",
    "--profile": "--subspace-dim",
    "--implicit": "--rating-range --filled --standardize --method",
}
_WHY = {"--delta": ", well below one over the number of people, such as 1e-6"}


def check_flags(context: typer.Context, private: bool) -> None:
    """Refuse flags that do not go together, and any privacy flag in a run that is not `private`."""
    known = {parameter.opts[0]: parameter for parameter in context.command.params}
    given = [
        flag for flag, each in known.items() if context.params[each.name or ""] not in (each.default, ())
    ]
    for flag in given:
        if getattr(known[flag], "rich_help_panel", None) == "Privacy" and not private:
            raise ValueError(
                f"{flag} is for a private run. Pass --epsilon too: without it nothing is private."
            )
        if others := [other for other in _EXCLUDES.get(flag, "").split() if other in given]:
            raise ValueError(f"{others[0]} does not go with {flag}.")
    for flag, needed in _NEEDS:
        choices = [other for other in needed.split() if other in known]
        if flag in given and choices and set(given).isdisjoint(choices):
            raise ValueError(f"{flag} needs {' or '.join(choices)}{_WHY.get(needed, '')}.")


def refuse(reason: str, **flags: object) -> None:
    """Raise if any of these flags was given. This serves rules that hold for only some commands or inputs."""
    for name, value in flags.items():
        if value is not None and value is not False and value != ():
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")
