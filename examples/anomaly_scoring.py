"""Learn what normal rows look like, flag the rows that do not, and say which measurement is off.

Data: Breast Cancer Wisconsin (Wolberg, Street and Mangasarian, 1995), as scikit-learn distributes it.
"""

import os

import numpy as np
from sklearn.datasets import load_breast_cancer

from gaussnode.client import Client

data, random = load_breast_cancer(as_frame=True), np.random.default_rng(0)
rows = data.data.mask(random.random(data.data.shape) < 0.02)  # Some readings are absent.
benign, malignant = rows[data.target == 1], rows[data.target == 0]
history = benign[::2].mask(random.random(benign[::2].shape) < 0.002, -9999)  # And some were filled in.

with Client(os.environ.get("GAUSSNODE_URL", "http://127.0.0.1:8000")) as client:
    fit = client.post("anomaly/fit", x=history)
    print(f"{fit['outlier'].sum()} of {len(history)} training rows were left out, whole or in part")
    for name, new in (("benign", benign[1::2]), ("malignant", malignant)):
        scores = client.post("anomaly/score", model=fit["model"], x=new, false_alarm_rate=0.05)
        culprit = rows.columns[scores["worst"][scores["score"].argmax()]]
        print(f"{name}: {scores['outlier'].mean():.0%} flagged; the strangest row is most off in {culprit!r}")
