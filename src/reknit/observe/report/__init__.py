"""The HTML page that `reknit report` writes."""
