"""Sources whose episodes a manifest lists."""
