"""One store for each kind of place that holds files, and what they share."""
