"""JSON and MessagePack, into and out of arrays."""
