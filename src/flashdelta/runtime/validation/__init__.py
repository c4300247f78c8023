"""Checks of a call. Only `audit` reads a tensor's values."""
