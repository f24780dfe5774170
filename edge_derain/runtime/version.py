"""The package version. It is defined here so that `run.pyz` includes it."""

VERSION = "0.7.0"
