"""What only a GPU has: fused operators and CUDA graphs. Each is checked at load against the portable path."""
