"""Small helpers that know nothing of the delta rule."""
