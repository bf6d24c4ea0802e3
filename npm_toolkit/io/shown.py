"""A file's own text, made fit for a message."""

# Enough to recognise a cell by.
_MAX_CHARACTERS = 60


def shown(text: str) -> str:
    r"""Cut long text, and spell out any character that a terminal would act on.

    Examples
    --------
    >>> print(shown("\x1b[31mred"))
    \x1b[31mred
    """
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_CHARACTERS])
    return escaped + "..." * (len(text) > _MAX_CHARACTERS)
