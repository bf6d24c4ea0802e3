"""Ratings and their ids, as blocks of whole users."""
