"""What a person sees of a job, all of it derived from the event log."""
