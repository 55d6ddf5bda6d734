"""One training script for each system. They run in the peers' environment too, so only one may import reknit."""
