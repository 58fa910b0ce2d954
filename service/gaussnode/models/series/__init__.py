"""Linear Gaussian chains. `chain.py` is the way in; `forward.py`, `backward.py` and `score.py` are its time loops."""
