"""`reknit demo`: one training script, run undisturbed and then through real faults."""
