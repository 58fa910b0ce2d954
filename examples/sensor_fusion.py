"""Follow 500 simulated targets in Earth-centred metres, from unlabelled detections good to a millimetre."""

import os

import numpy as np

from gaussnode.client import Client

COUNT, SENSOR_SD = 500, 0.001
random = np.random.default_rng(0)
site, eye = np.array([3978893.0, -8123.0, 4968362.0]), np.eye(3)
move = np.block([[eye, eye], [0 * eye, eye]])  # The state is position and velocity, a second apart.
push = 0.05 * np.vstack([eye / 2, eye])  # Random acceleration. Its covariance is singular, which `affine` allows.
position = np.eye(3, 6)

truth = np.hstack([site + random.uniform(-5000, 5000, (COUNT, 3)), random.normal(0, 10, (COUNT, 3))])
tracks = {"mean": truth + random.normal(size=truth.shape), "variance": np.ones(6)}

with Client(os.environ.get("GAUSSNODE_URL", "http://127.0.0.1:8000")) as client:
    for second in range(1, 6):
        truth = truth @ move.T + random.normal(size=(COUNT, 3)) @ push.T
        detections = random.permutation(truth[:, :3] + SENSOR_SD * random.normal(size=(COUNT, 3)))

        tracks = client.post("gaussian/affine", gaussian=tracks, matrix=move, noise_covariance=push @ push.T)[
            "gaussian"
        ]
        expected = client.post("gaussian/affine", gaussian=tracks, matrix=position, noise_covariance=SENSOR_SD**2 * eye)
        gates = client.post(
            "gaussian/log-density",
            x=detections,
            gaussian=expected["gaussian"],
            pairing="all",
            outputs=["mahalanobis_squared"],
        )["mahalanobis_squared"]
        # A track with no detection inside its gate gets NaN, a missing reading, and coasts.
        readings = np.where(gates.min(axis=0)[:, None] < 40, detections[gates.argmin(axis=0)], np.nan)
        tracks = client.post(
            "gaussian/observe", gaussian=tracks, matrix=position, y=readings, noise_variance=[SENSOR_SD**2] * 3
        )["gaussian"]

        errors = (tracks["mean"] - truth).std(axis=0)
        print(
            f"second {second}: position within {1e3 * errors[:3].mean():.1f} mm, velocity {errors[3:].mean():.3f} m/s"
        )
