"""Fakes, fixtures and utilities that the tests share."""
