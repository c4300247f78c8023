"""What the command line does. The library never imports it."""
