"""`abreast check` for a script that is written for another trainer. Each run is the whole script, started afresh."""
