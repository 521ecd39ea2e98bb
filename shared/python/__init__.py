"""The run-time that every nearops package carries a private copy of."""
