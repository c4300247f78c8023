"""What the kernels cost on a card, found by compiling them. None of it needs a GPU."""
