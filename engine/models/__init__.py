"""Model families. Each is written against `Kernels` and knows nothing of serving."""
