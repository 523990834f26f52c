"""The public functions: their signatures and docs, and what autocast and autograd mean for each."""
