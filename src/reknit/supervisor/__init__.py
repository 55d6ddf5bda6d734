"""One per machine: devices, processes, containment, logs, signals and the control socket. No torch."""
