"""Saved results, release folders, and the wording of receipts and ledgers."""
