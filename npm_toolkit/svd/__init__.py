"""The singular vectors of a matrix as it is: rows, entries and graphs."""
