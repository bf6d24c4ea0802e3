"""The noisy power method, and the row blocks that it runs over. Nothing here knows of privacy."""
