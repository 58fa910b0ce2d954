"""The graph route: its fields, the checks that turn them into a graph, its stored state, and its answer."""
