"""A dataset's folder: shards, receipts, versions and the log. `docs/format.md` describes the files."""
