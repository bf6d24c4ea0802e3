"""A table of people: its preparation, its measurements, and what is estimated from those."""
