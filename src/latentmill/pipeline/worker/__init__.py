"""The worker: from episodes to shard files and receipts."""
