"""Each encoder family, and the estimates of a job."""
