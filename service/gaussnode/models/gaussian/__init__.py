"""One Gaussian, estimated from rows."""
