"""The job's pydantic model, and the code that reads it from a YAML file or a dict."""
