"""The machinery of `flashdelta bench`: cases, contenders, checks, timing and reports."""
