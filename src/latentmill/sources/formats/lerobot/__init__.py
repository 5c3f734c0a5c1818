"""LeRobot datasets, with their rows in Parquet or in Lance."""
