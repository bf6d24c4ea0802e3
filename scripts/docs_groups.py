"""A griffe extension that keeps a numpydoc entry such as ``seed, device`` as one entry in the reference.

Griffe repeats the text for each name, and gives all of them the type and default of the first.
"""

from itertools import groupby
from typing import Any

import griffe


class KeepGroups(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        for section in obj.docstring.parsed if obj.docstring else ():
            if isinstance(section, griffe.DocstringSectionParameters):
                groups = groupby(section.value, lambda entry: (entry.description, str(entry.annotation)))
                section.value = [_joined(list(entries)) for _, entries in groups]


def _joined(entries: list[griffe.DocstringParameter]) -> griffe.DocstringParameter:
    if len(entries) == 1:
        return entries[0]
    names = ", ".join(entry.name for entry in entries)
    return griffe.DocstringParameter(names, description=entries[0].description)
