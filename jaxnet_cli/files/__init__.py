"""Reading CSV, TSV and Parquet files as people save them, into typed pyarrow columns."""
