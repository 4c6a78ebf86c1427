"""What headrace needs from the operating system."""
