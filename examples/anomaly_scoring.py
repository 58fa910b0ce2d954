"""Learn what normal rows look like, flag the rows that do not, and say which measurement is off.

Data: Breast Cancer Wisconsin (Wolberg, Street and Mangasarian, 1995), as scikit-learn distributes it.
"""

import os

import numpy as np
from sklearn.datasets import load_breast_cancer

from gaussnode.client import Client

data = load_breast_cancer(as_frame=True)
# These measurements are positive and skewed. Their cube roots are much nearer to Gaussian.
rows = np.cbrt(data.data)
rows = rows.mask(np.random.default_rng(0).uniform(size=rows.shape) < 0.02)  # Some readings are absent.
benign, malignant = rows[data.target == 1], rows[data.target == 0]

with Client(os.environ.get("GAUSSNODE_URL", "http://127.0.0.1:8000")) as client:
    # A summary is all that needs storing: later rows merge into it.
    stored = client.post("gaussian/fit", x=benign[0::3], outputs=["summary"])["summary"]
    normal = client.post("gaussian/fit", x=benign[1::3], summaries=[stored])["gaussian"]

    for name, new in (("benign", benign[2::3]), ("malignant", malignant)):
        scores = client.post(
            "gaussian/log-density", x=new, gaussian=normal, outputs=["log_tail_probability", "z_scores"]
        )
        # Gaussian rows would be flagged once in a thousand. These have heavier tails, so expect more.
        flagged = scores["log_tail_probability"] < np.log(0.001)
        worst = scores["log_tail_probability"].argmin()
        culprit = rows.columns[np.nanargmax(np.abs(scores["z_scores"][worst]))]
        print(f"{name}: {flagged.mean():.0%} flagged; the strangest row is most off in {culprit!r}")

    drifted = client.post("gaussian/fit", x=malignant)["gaussian"]
    print(f"drift from benign to malignant: {client.post('gaussian/kl', p=drifted, q=normal)['kl']:.0f} nats")
