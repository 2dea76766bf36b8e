"""Penalties and constraints: a value and a prox over any pytree."""
