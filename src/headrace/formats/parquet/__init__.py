"""Parquet files, read and written through pyarrow."""
