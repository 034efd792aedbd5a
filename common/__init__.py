"""What two parties share. Nothing in here is public."""
