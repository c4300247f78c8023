"""Drop-ins for other libraries. Each translates their calls to `prefill` and `decode`, and is opt-in."""
