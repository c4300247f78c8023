"""Which tiles the Triton kernels use: a rule for each family of cards, and measured tables that override it.

None of it needs Triton or a GPU. Tiles depend on a call's size only through its *work*, rows times value heads, and
only in classes that span at least a factor of two, because warm-up finds the classes by doubling the rows.
"""
