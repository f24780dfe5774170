"""Modules that the scripts and the tests share."""
