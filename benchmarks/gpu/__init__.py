"""What has to be checked on a GPU."""
