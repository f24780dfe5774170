"""The drift report: what INT8 changed, as data and as a web page."""
