"""Private clustering."""
