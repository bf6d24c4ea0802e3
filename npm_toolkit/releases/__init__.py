"""What a release is stored as."""
