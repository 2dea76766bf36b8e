"""The ways in which JAX reads X: dense, sparse, streamed, sharded, or as moments."""
