"""Real processes, sockets and disks, under faults."""
