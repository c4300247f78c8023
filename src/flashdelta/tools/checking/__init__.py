"""Compares calls with the float64 reference, for `flashdelta check` and the tests. No compute path imports this."""
