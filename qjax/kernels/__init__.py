"""Matmuls, convolutions and pools on int8 codes: exact, by the fastest way on each backend."""
