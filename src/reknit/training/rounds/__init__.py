"""Runs the protocol of `core.member`: rounds of shared work, and the joins, audits and saves between them."""
