"""The back ends, which are peers behind `interface.Backend`, and what they know about a device."""
