"""Solutions, their pictures and their files."""
