"""What the tracker keeps in its database."""
