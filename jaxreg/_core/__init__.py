"""Foundations: pytree records, statuses, array helpers and the input boundary."""
