"""Lets scripts that were written for LitData run, or tells them what to change. See docs/migrating.md."""
