"""How ranks talk to each other: collectives, the key-value store and the watchdog."""
