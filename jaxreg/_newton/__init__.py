"""The JAX engine: Newton steps made of matrix products, batched over problems."""
