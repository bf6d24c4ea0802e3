"""A file's own text, made fit for a message."""

from npm_toolkit.runtime.terminal import one_line

# Enough to recognise a cell by.
_MAX_CHARACTERS = 60


def shown(text: str) -> str:
    r"""Cut long text, and spell out any character that a terminal would act on.

    Examples
    --------
    >>> print(shown("\x1b[31mred"))
    \x1b[31mred
    """
    return one_line(text[:_MAX_CHARACTERS]) + "..." * (len(text) > _MAX_CHARACTERS)
