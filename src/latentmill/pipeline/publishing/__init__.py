"""From receipts to a validated, published version."""
