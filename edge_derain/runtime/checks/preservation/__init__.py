"""The `preservation` verdict: whether deraining retains people, vehicles and the scene."""
