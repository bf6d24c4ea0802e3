"""Tables in, tables out. How each file was read is logged at level INFO, for the curator."""
