"""The loop, subspace geometry and the least-squares half-step. Nothing here knows of privacy."""
