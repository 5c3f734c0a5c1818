"""What the tests share: drawn data, tiny models, servers and ways to call the product."""
