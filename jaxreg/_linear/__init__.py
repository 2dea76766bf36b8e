"""Linear models: designs, quadratic kernels, Newton steps and certificates."""
