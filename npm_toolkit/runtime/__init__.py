"""Devices, threads, Dask, progress, argument checks and public randomness."""
