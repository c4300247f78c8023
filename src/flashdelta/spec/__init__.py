"""What a call is made of: pools, journals, gates and the other value objects, and the problem that they pose."""
