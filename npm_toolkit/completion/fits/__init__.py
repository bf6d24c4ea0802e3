"""Fits without privacy."""
