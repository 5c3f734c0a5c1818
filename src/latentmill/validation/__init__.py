"""The pandera schemas that decide what is published, and the warnings."""
