"""Files into tables. The commands' guarantee rests on this folder.

How each file was read is logged at level INFO, for the curator.

In a private run the reader keeps one rule: a record may stop the run, and never changes how another record
is read, which columns exist, or what is published as a name. Cells are looked at only to stop and to suggest
a flag. Each place where a run without privacy goes on instead tests ``layout.private``.

A file goes through `sources`, `text`, `outline` and `delimited` to become a `table`. From that, `long`,
`wide`, `matrices`, `declared` and `edge_lists` take what a command needs.
"""

from npm_toolkit.lazy import attach

__getattr__, _ = attach(__name__, __file__)
