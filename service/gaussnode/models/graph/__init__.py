"""Variational message passing on any graph of the nodes (Winn and Bishop, JMLR 6, 2005).

`model`, `products` and `blocks` describe a graph and hold no numbers. `costs` gives its cost and messages, and
`updates` turns messages into beliefs. `fit` repeats that from a `start`, with the moves that sweeps make slowly.
A `tape` records each message once, and `pooling` stands a few rows in for many where it can.
"""
