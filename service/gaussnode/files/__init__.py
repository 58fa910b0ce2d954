"""The one reader of CSV files, behind `POST /v1/table` and the command line."""
