"""Read records from CSV, Excel and Parquet files, and from pandas frames."""
