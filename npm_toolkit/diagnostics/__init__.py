"""Exact errors and geometry. These read raw data, so nothing that they return is private."""
