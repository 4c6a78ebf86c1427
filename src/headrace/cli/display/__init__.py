"""Samples and tables, for a terminal or a web page."""
