"""`graph/fit` through each interface, beside BayesPy in process with a start, an order and rotations chosen for it."""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks import graph_models as models
from benchmarks.servers import JSON, PACKED, body_of, poster
from benchmarks.timing import heading, milliseconds, repeated, row, verdict
from gaussnode.client import Client

# The target holds where BayesPy takes over so many milliseconds, and needs a cost no higher but for these nats.
TARGET, SLOW, ROUNDING = 20, 500, 1e-4
# At the smaller size BayesPy takes a second or a few, and our fixed costs weigh most.
ROWS = {
    models.regression: (400_000, 800_000),
    models.components: (1000, 5000),
    models.mixture: (3000, 20_000),
    models.random_effects: (800_000, 2_000_000),
    models.state_space: (100, 1000),
    models.hidden_markov: (3000, 20_000),
}


def table(seed, server):
    random = np.random.default_rng(seed)
    heading("Graphs (ms)", "Model", "rows", "JSON", "packed", "client", "BayesPy", "×", "cost less BayesPy's")
    with Client(server.url) as client:
        for model, rows in [(own, int(each * random.uniform(0.8, 1.2))) for own in ROWS for each in ROWS[own]]:
            own, times = model(random, rows), []
            call = partial(client.post, "graph/fit", **own.request)
            for media_type in (JSON, PACKED):
                with poster(server, "/v1/graph/fit?engine=cpu", body_of(own.request, media_type), media_type) as post:
                    times.append(statistics.median(each[0] for each in repeated(post, 0.3, 3)))
            started = time.perf_counter()
            cost, peer = own.peer_fit()[1], 1e3 * (time.perf_counter() - started)
            ratio, lead = verdict(peer / times[1], TARGET if peer > SLOW else None), call()["cost"] - cost
            shown = f"{lead:+.4f}" if lead < ROUNDING else f"**{lead:+.4f}** (higher)"
            row(model.__name__.replace("_", " "), f"{rows:,}", *times, milliseconds(call), peer, ratio, shown)
