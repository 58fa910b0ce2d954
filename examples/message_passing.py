"""Variational message passing with the vector node: a mixture of three Gaussians, written by hand.

Data: Anderson's irises (Fisher, 1936), as scikit-learn distributes them.
"""

import os

import numpy as np
from scipy.special import softmax, xlogy
from sklearn.datasets import load_iris

from gaussnode.client import Client

x, species = load_iris(return_X_y=True)
K, D = 3, x.shape[1]
# A prior with a batch axis stands for K beliefs, one for each component.
mean_prior = {"mean": np.tile(x.mean(axis=0), (K, 1)), "variance": np.full(D, 100.0)}
precision_prior = {"dof": np.full(K, D + 1.0), "inverse_scale": 0.1 * np.eye(D)}

precision = precision_prior
shares = np.eye(K)[np.digitize(x[:, 2], np.quantile(x[:, 2], [1 / 3, 2 / 3]))]  # Start from petal length.
node = {"x": x, "pairing": "all"}

with Client(os.environ.get("GAUSSNODE_URL", "http://127.0.0.1:8000")) as client:
    for sweep in range(1, 11):
        means = client.post("vector-node/update-mean", **node, weights=shares, precision=precision, prior=mean_prior)
        mean = means["posterior"]
        precisions = client.post(
            "vector-node/update-precision", **node, weights=shares, mean=mean, prior=precision_prior
        )
        precision = precisions["posterior"]
        costs = client.post("vector-node/cost", **node, weights=shares, mean=mean, precision=precision)

        # The model's cost is the node's total, each parent's KL, and that of the assignments.
        cost = costs["total"] + means["kl"].sum() + precisions["kl"].sum() + xlogy(shares, K * shares).sum()
        print(f"sweep {sweep}: cost {cost:.4f}")
        shares = softmax(-costs["cost_p"], axis=1)

print(f"{np.mean(shares.argmax(axis=1) == species):.0%} of the flowers are with their species")
