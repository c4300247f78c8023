"""Drop-ins for other libraries. Each translates their calls to flashdelta's own, and is opt-in."""
