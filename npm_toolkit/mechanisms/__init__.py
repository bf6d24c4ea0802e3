"""What the private uses share. All of it sees released values only."""
