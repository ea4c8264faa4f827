"""Splitting CSV, TSV, Excel and Parquet files into named columns, as people save them."""
