"""gaussnode with its metrics taken out, to measure what they cost."""

from gaussnode.api.metrics import Metrics
from gaussnode.cli import main

Metrics.record = lambda *_: None
main()
