"""The figures of docs/tutorial.md. Each function draws one, and returns the numbers behind it."""
