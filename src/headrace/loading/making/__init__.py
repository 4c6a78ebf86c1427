"""Turns tickets into finished batches. Nothing here keeps a position."""
