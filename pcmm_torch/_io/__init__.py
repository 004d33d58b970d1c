"""What comes from outside: files, messages and plain numbers, and the limits on them."""
