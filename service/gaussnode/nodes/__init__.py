"""The two nodes: beliefs in, and costs, messages and updated beliefs out."""
