"""Going through a batch: blocks, threads, and the status of each item."""
