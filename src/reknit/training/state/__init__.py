"""The tracked state: reading and loading it, copying it to joiners, saving it, and comparing replicas."""
