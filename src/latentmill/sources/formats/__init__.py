"""One module for each dataset layout."""
