"""Read delimited text, workbooks, Parquet and .npz files as feature matrices with labels."""
