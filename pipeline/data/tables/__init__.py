"""Reads CSV, JSON Lines and Parquet files into rows."""
