"""Read and write log files, through DuckDB."""
