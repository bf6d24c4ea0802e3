"""A matrix as blocks of rows: dense or sparse, in memory, on disk or on Dask."""
