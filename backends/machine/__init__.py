"""The machine that a backend runs on: its memory, cores, GPUs, ranks and threads."""
